"""Causal prefill of whole prompts."""

import functools

from . import Cases, Times, paged, peers

CONTENDERS = {
    "ours_portable": paged.portable,
    "cudnn_paged": peers.cudnn_paged,
    "flashinfer_paged": peers.flashinfer_paged,
    "fa3_dense": peers.fa3_dense,
}


def measure(lengths: list[int]) -> Times:
    return paged.Batch(lengths, lengths).measure(CONTENDERS)


def cases() -> Cases:
    for batch, length in ((8, 1024), (2, 4096), (1, 16384)):
        yield f"{batch}x{length}", functools.partial(measure, [length] * batch)
