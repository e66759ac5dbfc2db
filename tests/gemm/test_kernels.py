"""A tiny case for every kernel of the GEMMs, through the C interface and without Paddle."""

import unittest
from ctypes import c_int32

import numpy as np
from support import DEVICE, c_api, each
from support.c_api import SCALE_BLOCK, Buffer, Scratch, Tensor, gemm_params, run_gemm, struct
from support.fp8 import Gemm
from support.numerics import E4M3, E5M2

STRUCTS = {
    "fp8_gemm": struct(
        (Tensor, "x weight x_scale weight_scale bias out"), (Scratch, "scratch"), (c_int32, "fast_accum"), SCALE_BLOCK
    ),
    "linear": struct((Tensor, "x weight bias out"), (Scratch, "scratch")),
}
GEMMS = {f"tuned_{m}": (m, 272, 400) for m in (1, 9, 17, 33, 65, 129, 300)} | {
    "tuned_deep": (3, 128, 4224),
    "tuned_wide": (513, 4112, 144),
    "tuned_swapped": (200, 8192, 512),
    "tuned_two_splits": (100, 2048, 4096),
    "portable_few_rows": (3, 17, 33),
    "portable_many_rows": (131, 70, 200),
    "no_k": (2, 3, 0),
}


@c_api.needs_c_interface
class KernelTest(unittest.TestCase):
    @each(GEMMS)
    def test_gemm(self, shape):
        for gemm in (Gemm(*shape), Gemm(*shape, E5M2, "float32", has_bias=False, fast_accum=True)):
            gemm.check(run_gemm(gemm))

    @each(GEMMS)
    def test_block_scales(self, shape):
        for gemm in (Gemm(*shape, scale_block=(128, 128)), Gemm(*shape, out_dtype="float32", scale_block=(1, 32))):
            gemm.check(run_gemm(gemm))

    @each(GEMMS)
    def test_linear(self, shape):
        for gemm in (Gemm(*shape, "bfloat16"), Gemm(*shape, "float16", "float32", has_bias=False)):
            gemm.check(run_gemm(gemm))

    @each([3, 40])
    def test_operands_strided_along_k(self, m):
        formats = [(E4M3, None), (E4M3, (16, 64)), ("bfloat16", None), ("float16", None)]
        for dtype, scale_block in formats + [("float32", None)] * (DEVICE == "cpu"):
            gemm = Gemm(m, 37, 403, dtype, scale_block=scale_block)
            for name in ("x", "weight"):
                matrix = getattr(gemm, name)
                gemm.check(run_gemm(gemm, **{name: Buffer(matrix.T).view(matrix.shape, (1, len(matrix)))}))

    @each([(0, 128), (128, 0), (-1, 64), (1, 16), (1, 2**32 + 128)])
    def test_bad_scale_block(self, scale_block):
        params = gemm_params(Gemm(2, 3, 16))
        params.scale_block_rows, params.scale_block_columns = scale_block
        code, message = c_api.call("fp8_gemm", params)
        self.assertEqual(code, c_api.BAD_VALUE)
        self.assertRegex(message, r"fp8_gemm: scale_block must have .* 32, 64 or 128 columns")
        self.assertTrue(np.isnan(params.kept_alive["out"].buffer.read()).all())

    @unittest.skipUnless(DEVICE == "cpu", "a GPU's scratch follows its plan")
    def test_scratch_is_enough_for_fewer_rows(self):
        for dtype, scale_block in [(E4M3, None), (E4M3, (1, 32)), ("float16", None)]:
            gemms = (Gemm(m, 300, 72, dtype, scale_block=scale_block) for m in (1, 16, 17, 48, 100, 528, 529, 1100))
            sizes = [gemm_params(gemm).scratch.bytes for gemm in gemms]
            self.assertEqual(sizes, sorted(sizes))
