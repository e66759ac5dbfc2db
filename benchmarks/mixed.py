"""A prefill chunk in one call with ragged decodes, and speculative decoding."""

import functools

from . import Cases, Times, gpu, paged, peers


def measure(rows: list[int], lengths: list[int]) -> Times:
    batch = paged.Batch(rows, lengths)
    return batch.measure({"cudnn_paged": peers.cudnn_paged}) | {"read_floor": gpu.read_floor(batch.cache_bytes)}


def cases() -> Cases:
    yield "chunk+ragged64", functools.partial(measure, [2048] + [1] * 64, [4096 + 2048, *paged.RAGGED64])
    yield "spec64", functools.partial(measure, [4] * 64, [4096] * 64)
