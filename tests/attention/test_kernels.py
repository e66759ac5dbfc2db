"""A tiny case for every kernel of paged_attention, through the C interface and without Paddle."""

import unittest
from ctypes import c_float, c_int32, c_int64

from support import BAD_METADATA_RAISES, c_api, each
from support.attention import INT32_MAX, Case, Step
from support.attention_check import check
from support.c_api import Scratch, Tensor, struct
from support.numerics import E4M3, about

STRUCTS = {
    "paged_attention": struct(
        (Tensor, "qkv q k v key_cache value_cache block_tables query_offsets kv_lens slots rope_table positions"),
        (Tensor, "sinks q_norm k_norm k_scale v_scale out lse"),
        (Scratch, "scratch"),
        (c_int64, "window max_query_len"),
        (c_float, "scale softcap norm_eps"),
        (c_int32, "has_scale interleaved non_causal batch_invariant"),
        (c_int64, "share_prefixes"),
    ),
}
MIXED = [(70, 300), (0, 0), (1, 200), (5, 70)]
OPTIONS = dict(window=100, softcap=5.0, sinks=True, q_norm="float32", k_norm="float32", positions="int64")
ATTENTION = {
    "tuned_64": Case(MIXED, 2, 1, 64, 16, dtype="float16"),
    "tuned_128": Case(MIXED, 4, 2, 128, 64, padding=1, return_lse=True),
    "tuned_128_options": Case(MIXED, 2, 1, 128, 32, **OPTIONS, batch_invariant=True),
    "tuned_256": Case(MIXED, 2, 1, 256, 128, interleaved=True),
    "tuned_big_group": Case([(8, 70), (9, 9)], 20, 1, 64),
    "tuned_long_context": Case([(20, 8200), (9, 9)], 4, 1, 64),
    "tuned_96": Case(MIXED, 2, 1, 96, 24, cache_dtype=E4M3),
    "tuned_adjacent_heads": Case([(70, 70), (1, 700)], 4, 4, 96),
    "tuned_192": Case(MIXED, 2, 1, 192, 8),
    "tuned_cut_prefill": Case([(70, 1100)], 2, 1, 64),
    "tuned_splits": Case([(70, 1100), (1, 1100)], 1, 1, 64, batch_invariant=True),
    "tuned_shared": Case([(2, 400), (1, 330), (70, 70)], 2, 1, 64, share_prefixes=True, prefixes=(0, 320)),
    "tuned_norms": Case(MIXED, 2, 1, 128, 16, q_norm="bfloat16", k_norm="float32"),
    "tuned_fp8_norms": Case(MIXED, 2, 1, 128, 64, q_norm="float32", k_norm="bfloat16", cache_dtype=E4M3),
    "tuned_fp8": Case(MIXED, 2, 1, 128, 64, cache_dtype=E4M3),
    "tuned_int8": Case(MIXED, 2, 1, 64, 16, cache_dtype="int8"),
    "portable": Case(MIXED, 3, 1, 72, 5, rotary_dim=22, layout="separate"),
    "portable_int8": Case(MIXED, 1, 1, 200, 3, cache_dtype="int8", **OPTIONS),
}


@c_api.needs_c_interface
class KernelTest(unittest.TestCase):
    @each(ATTENTION)
    def test_attention(self, case):
        for step in (Step(case), Step(case.but(sequences=[(1, 200), (0, 0), (1, 1)], max_query_len=1))):
            with about(step.case):
                result = c_api.run_attention(step)
            check(step, result)

    @each({"tuned": 128, "portable": 72})
    def test_attention_with_bad_metadata(self, head_dim):
        for case in (Case(MIXED, 2, 1, head_dim), Case([(1, 40)] * 4, 2, 1, head_dim, max_query_len=1)):
            for name in ("block_tables", "kv_lens", "query_offsets"):
                for bad in (-1, INT32_MAX):
                    step = Step(case)
                    getattr(step, name)[2:] = bad
                    params = c_api.attention_params(step)
                    with about(f"{case} with {name}[2:] = {bad}"):
                        code, _ = c_api.call("paged_attention", params)
                        self.assertEqual(code, c_api.BAD_VALUE if BAD_METADATA_RAISES else c_api.OK)
                        c_api.attention_result(params)
