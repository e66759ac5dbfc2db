"""A tiny case for every kernel of latent_attention, through the C interface and without Paddle."""

import ctypes
import unittest
from ctypes import c_float, c_int32, c_int64

import numpy as np
from support import BAD_METADATA_RAISES, c_api, each
from support.attention import INT32_MAX
from support.c_api import Buffer, Scratch, Tensor, struct
from support.numerics import E4M3, about

from .reference import DEEPSEEK, LatentCase, LatentStep

STRUCTS = {
    "latent_attention": struct(
        (Tensor, "q kv kv_up cache block_tables query_offsets kv_lens kv_norm rope_table positions cache_scale out"),
        (Scratch, "scratch"),
        (c_int64, "max_query_len"),
        (c_float, "scale norm_eps"),
        (c_int32, "has_scale interleaved"),
    ),
}
MIXED = [(40, 100), (0, 0), (1, 200), (5, 70)]
DECODES = [(1, 400), (0, 0), (1, 1)]
CASES = {
    "decode": LatentCase(DECODES, 3, block_size=5, max_query_len=1, kv_norm="float32", positions="int64"),
    "decode_fp8": LatentCase(DECODES, 20, dtype="float16", cache_dtype=E4M3, max_query_len=1),
    "large_projection_tiles": LatentCase([(1, 9)] * 17, 70, max_query_len=1),
    "tuned_mixed": LatentCase(MIXED, 2, **DEEPSEEK, block_size=64, padding=1, interleaved=True),
    "tuned_mixed_fp8": LatentCase(MIXED, 3, cache_dtype=E4M3, kv_norm="bfloat16", scale=-0.1),
    "tuned_cut_tiles": LatentCase([(1, 900)], 70, dtype="float16", max_query_len=1),
    "tuned_many_pieces_fp8": LatentCase([(1, 130), (2, 3), (1, 64)] * 60, 2, cache_dtype=E4M3, block_size=8),
    "tuned_long_chunks": LatentCase([(200, 230), (1, 50), (192, 192)], 2, padding=1),
}


def make_params(step):
    fields = step.tensors | step.options | {"has_scale": step.case.scale is not None}
    return c_api.make_params("latent_attention", **fields, out=Buffer.dirty(*step.out_type))


def results(params):
    return [params.kept_alive[name].buffer.read() for name in ("out", "cache")]


@c_api.needs_c_interface
class KernelTest(unittest.TestCase):
    @each(CASES)
    def test_latent_attention(self, case):
        step = LatentStep(case)
        params = make_params(step)
        c_api.require_ok(c_api.call("latent_attention", params))
        step.check(*results(params))

    @each({name: CASES[name] for name in ("decode", "tuned_mixed_fp8", "tuned_long_chunks")})
    def test_latent_attention_with_bad_metadata(self, case):
        for name in ("block_tables", "kv_lens", "query_offsets"):
            for bad in (-1, INT32_MAX):
                step = LatentStep(case)
                step.tensors[name][2:] = bad
                params = make_params(step)
                with about(f"{case} with {name}[2:] = {bad}"):
                    code, _ = c_api.call("latent_attention", params)
                    self.assertEqual(code, c_api.BAD_VALUE if BAD_METADATA_RAISES else c_api.OK)
                    results(params)

    def test_scratch_does_not_grow_with_the_context(self):
        step = LatentStep(CASES["tuned_long_chunks"])
        params, sizes = make_params(step), [c_int64(), c_int64()]
        for columns, size in zip((1 << 17, 1 << 19), sizes, strict=True):
            params.block_tables = params.kept_alive["block_tables"] = Buffer(np.zeros((3, columns), np.int32)).view()
            c_api.require_ok(c_api.call("latent_attention_scratch", params, ctypes.byref(size)))
        self.assertEqual(sizes[0].value, sizes[1].value)
