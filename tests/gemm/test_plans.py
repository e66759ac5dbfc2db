"""How the Hopper GEMM divides a problem, and its kernel for each format and tile."""

import unittest

from fastdeploy_ops.cli import tune
from fastdeploy_ops.ops import gemm_tuning
from fastdeploy_ops.ops.gemm_tuning import Entry, Plan

import pytest
from support import TESTS, each
from support.c_api import run_gemm
from support.fp8 import Gemm
from support.numerics import about
from support.programs import build, output_of

from .test_tuning import VERSION_1_TILES, needs_hopper

TILES = [*VERSION_1_TILES, (128, 144), (128, 176)]


@pytest.mark.host_only
class PlanTest(unittest.TestCase):
    def test_every_shape_has_a_plan_that_fits_and_covers_its_output(self):
        self.assertEqual(output_of(build(type(self), "g++", "-O1", TESTS / "gemm/plans.cc")), "")


@needs_hopper
class EveryKernelTest(unittest.TestCase):
    """A format that has no kernel for a tile takes its built-in plan instead."""

    def check(self, gemm, tile, sharings):
        self.addCleanup(gemm_tuning.use, [])
        for swapped in (0, 1):
            for sharing in sharings:
                plan = Plan(*(tile[::-1] if swapped else tile), swapped, *sharing, 1)
                gemm_tuning.use([Entry(tune.hopper_card()[0], gemm.n, gemm.weight[0].nbytes, gemm.m, gemm.m, plan)])
                with about(plan):
                    gemm.check(run_gemm(gemm))

    @each(TILES)
    def test_formats(self, tile):
        for gemm in (
            Gemm(270, 328, 1168, scale_block=(128, 128)),
            Gemm(270, 328, 432, out_dtype="float16", scale_block=(1, 128)),
            Gemm(270, 328, 432, scale_block=(48, 32)),
            Gemm(270, 328, 216, "bfloat16"),
            Gemm(270, 328, 216, "float16", "float16"),
        ):
            self.check(gemm, tile, [(2, 1, 1), (1, 1, 2), (1, 2, 3)])

    @each(TILES)
    def test_ctas_that_take_tile_after_tile(self, tile):
        m = 2 * tune.hopper_card()[1] * tile[0] + 5
        for scale_block in (None, (128, 128), (128, 64)):
            self.check(Gemm(m, 2 * tile[1] + 24, 144, fast_accum=True, scale_block=scale_block), tile, [(1, 1, 1)])
        self.check(Gemm(m, 2 * tile[1] + 24, 72, "bfloat16"), tile, [(1, 2, 1)])
