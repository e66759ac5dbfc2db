"""What an attention call costs apart from its kernels' speed: host time, the block_attn adapter, and long contexts."""

import functools
import statistics
import time
from collections.abc import Callable

import fastdeploy_ops as ops

import paddle
import torch

from . import Cases, Times, gpu, paged, peers

CALLS, ROUNDS = 100, 9


def eager(call: Callable[[], object], *, wait: bool) -> float:
    """Median microseconds of an eager call: until it returns, or with `wait` until the GPU has done them all."""
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        if wait:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / CALLS)
    return statistics.median(times)


def against_block_attn(rows: list[int], lengths: list[int], *, wait: bool) -> Times:
    batch = paged.Batch(rows, lengths)
    prefilling = [count if count == length else 0 for count, length in zip(rows, lengths, strict=True)]
    cached = [length - count for count, length in zip(rows, lengths, strict=True)]
    info = ops.get_infer_param(paddle.to_tensor(prefilling, "int32"), paddle.to_tensor(cached, "int32"))
    table = gpu.to_paddle(gpu.to_torch(batch.options["rope_table"]).repeat(1, 1, 2)[:, None, :, None])
    arguments = (*batch.inputs[0], None, table, batch.metadata[0], None, None, None, *info[14:])
    arguments += (info[11], info[7], info[12], info[8], "NEOX")

    gpu.check("block_attn", ops.block_attn(*arguments), gpu.to_torch(batch.ours(0)).float(), paged.ERROR_BOUND)
    calls = {
        "ours": functools.partial(ops.paged_attention, *batch.inputs[0], *batch.metadata, **batch.options),
        "block_attn": functools.partial(ops.block_attn, *arguments),
    }
    return {name: eager(call, wait=wait) for name, call in calls.items()}


def long_context() -> Times:
    """`tenth_x10` is ten times a tenth of the context."""
    tenth = paged.Batch([1], [32768]).measure({})["ours"]
    return paged.Batch([1], [327680]).measure({}) | {"tenth_x10": 10 * tenth}


def short_chunk() -> Times:
    contenders = {"cudnn_paged": peers.cudnn_paged, "flashinfer_paged": peers.flashinfer_paged}
    return paged.Batch([32], [32768]).measure(contenders)


def cases() -> Cases:
    batches = {"decode": ([1] * 64, [1024] * 64), "mixed": ([512] + [1] * 63, [512] + [1024] * 63)}
    for name, (rows, lengths) in batches.items():
        yield f"host:{name}", functools.partial(against_block_attn, rows, lengths, wait=False)
        yield f"eager:{name}", functools.partial(against_block_attn, rows, lengths, wait=True)
    yield "1x327680", long_context
    yield "32_on_32768", short_chunk
