"""The row-wise ops on 8192 tokens of Llama 3 8B, against a copy that reads and writes as many bytes in all."""

import functools
from collections.abc import Callable
from typing import Any

import fastdeploy_ops as ops

import torch

from . import Cases, Times, gpu

TOKENS, HIDDEN, INTERMEDIATE, HEADS, HEAD_DIM = 8192, 4096, 14336, 32, 128
SETS = 4
QUANTIZED_ERROR_BOUND = 0.03  # rounding to e4m3 is 0.027


def against_copy(call: Callable[[int], Any], moved_bytes: int) -> Times:
    """A copy is a memcpy or an element-wise kernel, whichever is faster."""
    source, target = (gpu.random(SETS, moved_bytes // 4) for _ in range(2))
    times = gpu.time_calls(
        {
            "ours": call,
            "memcpy": lambda i: target[i].copy_(source[i]),
            "kernel": lambda i: torch.neg(source[i], out=target[i]),
        },
        SETS,
    )
    return {"ours": times.pop("ours"), "copy": min(times.values())}


def inputs(*shape: int) -> tuple[list[Any], torch.Tensor]:
    """SETS Paddle tensors, and the first in float32."""
    data = gpu.random(SETS, TOKENS, *shape)
    return [gpu.to_paddle(tensor) for tensor in data], data[0].float()


def quantizing(call: Callable[[int], Any], reference: torch.Tensor, bytes_per_output: int) -> Times:
    x8, scale = map(gpu.to_torch, call(0)[:2])
    gpu.check("ours", x8.float() * scale[:, None], reference, QUANTIZED_ERROR_BOUND)
    return against_copy(call, reference.numel() * bytes_per_output)


def quantize() -> Times:
    xs, x = inputs(HIDDEN)
    return quantizing(lambda i: ops.quantize_fp8(xs[i]), x, 3)


def rms_norm(with_residual: bool) -> Times:
    xs, x = inputs(HIDDEN)
    residuals, residual = inputs(HIDDEN) if with_residual else ([None] * SETS, 0)
    weight = gpu.to_paddle(gpu.random(HIDDEN))
    reference = torch.nn.functional.rms_norm(x + residual, [HIDDEN], gpu.to_torch(weight).float(), 1e-6)
    moved = 7 if with_residual else 3
    return quantizing(lambda i: ops.rms_norm_fp8(xs[i], weight, residual=residuals[i]), reference, moved)


def swiglu() -> Times:
    xs, x = inputs(2 * INTERMEDIATE)
    gate, up = x.chunk(2, dim=1)
    return quantizing(lambda i: ops.swiglu_fp8(xs[i]), torch.nn.functional.silu(gate) * up, 5)


def rope(interleaved: bool) -> Times:
    xs, x = inputs(HEADS, HEAD_DIM)
    table = ops.rope_table(TOKENS, HEAD_DIM)
    positions = gpu.to_paddle(torch.arange(TOKENS, device="cuda", dtype=torch.int32))

    def call(index: int) -> Any:
        return ops.rope(xs[index], positions, table, interleaved=interleaved)

    cos, sin = gpu.to_torch(table)[:, :, None]
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    gpu.check("ours", call(0), torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if interleaved else -2), 3e-3)
    return against_copy(call, x.numel() * 4)


def cases() -> Cases:
    yield "quantize_fp8", quantize
    yield "rms_norm_fp8", functools.partial(rms_norm, False)
    yield "rms_norm_fp8+residual", functools.partial(rms_norm, True)
    yield "swiglu_fp8", swiglu
    yield "rope", functools.partial(rope, False)
    yield "rope_interleaved", functools.partial(rope, True)
