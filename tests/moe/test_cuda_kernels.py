"""Sizes that reach each kernel, and the edges of the sort and of the chunks."""

import unittest

import numpy as np
from support import CUDA_KERNELS, c_api, each
from support.numerics import about, assert_same_bits, wide

from .reference import CHANNEL, Moe
from .test_kernels import fields

FORMATS = [("bfloat16", None), ("float16", None), ("bfloat16", CHANNEL)]
FORMATS += [("bfloat16", block) for block in [(128, 128), (1, 128), (64, 64)]]
SIZES = {  # tokens, top_k, experts, hidden, inner
    "one_token": (1, 2, 3, 2064, 48),
    "one_token_in_several_steps": (1, 6, 6, 4624, 1296),
    "one_token_on_a_warp_for_each_slot": (1, 16, 5, 48, 528),
    "one_token_with_too_many_slots": (1, 17, 5, 48, 32),
    "two_tokens": (2, 3, 48, 272, 144),
    "split_k": (3, 2, 3, 2064, 48),
    "tiles_of_16": (24, 2, 9, 272, 144),
    "tiles_of_32": (30, 2, 4, 272, 144),
    "tiles_of_64": (70, 2, 4, 272, 144),
    "tiles_of_128": (250, 2, 3, 256, 64),
    "wide_tiles_of_128": (250, 2, 3, 1072, 176),
    "gated_tiles": (250, 2, 3, 1168, 256),
}


def run(case):
    with about(case):
        (out,) = c_api.run("moe", {"out": (case.x.shape, case.dtype)}, **fields(case))
    return out


def check(case):
    case.check(run(case))


@unittest.skipUnless(CUDA_KERNELS, "only the CUDA kernels choose tiles")
class CudaKernelTest(unittest.TestCase):
    @each(SIZES)
    def test_every_format(self, sizes):
        for dtype, scales in FORMATS:
            check(Moe(*sizes, dtype, scales, skew=1, absent=0.1))

    def test_ctas_take_tile_after_tile(self):
        check(Moe(200, 4, 300, 144, 80, scales=(128, 128)))

    @each({"tiles_of_128": (256, 64), "wide_tiles_of_128": (528, 96)})
    def test_warpgroups_take_tiles_in_turn(self, sizes):
        check(Moe(2000, 8, 300, *sizes))

    @each({"bfloat16": ("bfloat16", None), "blocks": ("float16", (128, 128)), "tall_blocks": ("bfloat16", (256, 128))})
    def test_ctas_take_gated_tile_after_tile(self, format):
        check(Moe(1500, 8, 90, 144, 384, *format, skew=0.5))

    @each({"two_tokens": (2, 3, 48, 272, 144), "gated_tiles": (250, 2, 3, 272, 256)})
    def test_nan_stays_in_its_token(self, sizes):
        for dtype, scales in FORMATS:
            case = Moe(*sizes, dtype, scales)
            clean = run(case)
            case.x[1, -1] = np.nan
            out = run(case)
            self.assertTrue(np.isnan(wide(out[1])).all())
            assert_same_bits(np.delete(out, 1, axis=0), np.delete(clean, 1, axis=0))

    def test_routing_that_needs_the_most_tiles(self):
        case = Moe(17, 5, 40, 64, 48, scales=CHANNEL)
        case.experts[:] = np.r_[np.arange(40), np.arange(45) // 16].reshape(17, 5)
        check(case)

    def test_most_experts_and_several_chunks(self):
        check(Moe(67, 1024, 1024, 32, 16, "float16", absent=0.97))
