"""One new token for each sequence, with a bfloat16, an FP8 and an int8 cache."""

import functools

import torch

from . import Cases, Times, gpu, paged, peers, wanted

UNIFORM = [(1, 1024), (1, 32768), (16, 4096), (64, 1024), (64, 4096), (256, 2048)]
LENGTHS = {f"{batch}x{length}": [length] * batch for batch, length in UNIFORM} | {"ragged64": paged.RAGGED64}
GROUPS = {"uniform": r"^\d+x"}
CONTENDERS = {
    "ours_portable": paged.portable,
    "cudnn_paged": peers.cudnn_paged,
    "xqa_paged": peers.xqa_paged,
    "flashinfer_paged": peers.flashinfer_paged,
    "fa3_dense": peers.fa3_dense,
}


def measure(lengths: list[int]) -> Times:
    batch = paged.Batch([1] * len(lengths), lengths)
    times = batch.measure(CONTENDERS) | {"read_floor": gpu.read_floor(batch.cache_bytes)}
    for name, dtype in (("ours_fp8kv", torch.float8_e4m3fn), ("ours_int8kv", torch.int8)):
        if wanted(name):
            times |= paged.Batch(batch.rows, lengths, dtype).measure({}, name)
    return times | {"read_floor_8bit": gpu.read_floor(batch.cache_bytes // 2)}


def cases() -> Cases:
    for name, lengths in LENGTHS.items():
        yield name, functools.partial(measure, lengths)
