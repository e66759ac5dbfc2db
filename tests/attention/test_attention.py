"""paged_attention against float64: real models' shapes, each option, and the kernels' boundaries."""

import unittest

import numpy as np
from support import ATTENTION_DTYPES, each
from support.attention import Case, Step
from support.attention_check import accuracy_fault, attend, check
from support.device import CPU, check_attention, download, ops, paddle, run_attention, upload, upload_misaligned
from support.numerics import E4M3, about, assert_close, assert_same_bits, wide

# (rows, length): prefill, decode, an idle sequence, a chunk on a cached prefix, multi-token decode, a first token.
MIXED = [(70, 70), (1, 333), (0, 0), (37, 200), (4, 131), (1, 1)]
DECODE = [(1, 1), (1, 64), (1, 65), (0, 0), (1, 700), (1, 16)]
HEAD_DIMS = (64, 96, 128, 192, 256)
CACHES = {"16bit": None, "fp8": E4M3, "int8": "int8"}

MODELS = {
    "llama3_8b": Case(MIXED, 32, 8, 128, 64),
    "qwen25_7b": Case(MIXED, 28, 4, 128, 64),
    "qwen3": Case(MIXED, 16, 8, 128, 64, q_norm="bfloat16", k_norm="bfloat16"),
    "ernie45": Case(MIXED, 20, 4, 128, 64, interleaved=True),
    "gemma2": Case(MIXED, 16, 8, 256, 16, softcap=50.0, window=96, gain=4),
    "glm4": Case(MIXED, 32, 2, 128, 64, rotary_dim=64, interleaved=True),
    "phi3": Case(MIXED, 32, 32, 96, 16, dtype="float16"),
    "gpt_oss": Case(MIXED, 64, 8, 64, 16, sinks=True, window=128),
    "smollm2": Case(MIXED, 9, 3, 64, 16),
}

OPTIONS = {
    "none": {},
    "no_rope": dict(rotary_dim=0),
    "interleaved": dict(interleaved=True),
    "partial_rotary": dict(rotary_dim=32),
    "odd_pair_count": dict(rotary_dim=22),
    "positions_int32": dict(positions="int32"),
    "positions_int64": dict(positions="int64", padding=2),
    "scale": dict(scale=0.2),
    "zero_scale": dict(scale=0.0, return_lse=True),
    "negative_scale": dict(scale=-0.1, return_lse=True),
    "not_causal": dict(causal=False),
    "window_1": dict(window=1),
    "window_50": dict(window=50),
    "window_past_any_length": dict(window=2**31 - 1),
    "softcap": dict(softcap=3.0, gain=4),
    "sinks": dict(sinks=True, return_lse=True),
    "sinks_neither_scaled_nor_capped": dict(sinks=True, softcap=1.0, scale=0.3),
    "q_norm": dict(q_norm="float32", gain=4),
    "k_norm": dict(k_norm="bfloat16", norm_eps=0.5),
    "lse_and_padding": dict(return_lse=True, padding=5),
    "batch_invariant": dict(batch_invariant=True),
    "separate": dict(layout="separate"),
    "views": dict(layout="views"),
    "misaligned": dict(layout="misaligned"),
    "fp8_cache": dict(cache_dtype=E4M3),
    "int8_cache": dict(cache_dtype="int8"),
    "fp8_cache_single_scale": dict(cache_dtype=E4M3, single_scale=True, dtype="float16"),
    "int8_cache_single_scale": dict(cache_dtype="int8", single_scale=True, dtype="float16"),
}

BOUNDARIES = {
    "rows_1_to_10": Case([(rows, 60 + rows) for rows in range(1, 11)]),
    "eight_rows_promised": Case([(8, 8), (8, 69), (3, 129), (8, 1000)], max_query_len=8),
    "prefill_around_tiles": Case([(n, n) for n in (31, 32, 33, 63, 64, 65, 127, 128, 129, 257)], 4, 1),
    "prefill_without_groups": Case([(127, 127), (129, 300), (385, 385)], 2, 2),
    "long_prefill": Case([(1100, 1100)], 2, 1, block_size=64),
    "chunk_on_long_prefix": Case([(40, 5000)], 4, 1, block_size=256),
    "rows_around_a_decode_tile": Case([(rows, 2000 + rows) for rows in (16, 17, 64, 65, 128, 129)], 1, 1, 64),
    "tiles_just_past_a_wave": Case([(140, 1100)], 128, 1, 16),
    "invariant_splits": Case([(1, 9000), (3, 1030), (70, 2200), (1, 1023)], 2, 1, 64, batch_invariant=True),
    "chunk_of_many_heads": Case([(260, 4400), (1, 70)], 16, 16, 96),
    "chunk_of_many_fp8_heads": Case([(130, 4200)], 32, 32, 96, cache_dtype=E4M3),
    "decodes_of_small_blocks": Case([(1, 3000), (200, 300), (2, 90), (1, 1700)], 8, 8, 96),
    "chunk_with_long_window": Case([(150, 9000), (1, 3000), (20, 20)], 3, 1, 64, window=8200),
    "chunk_in_a_large_call": Case([(40, 9000)], 4, 1, 64, padding=1500),
    "window_across_tiles": Case([(400, 700), (8, 3000), (1, 129)], 3, 1, window=129),
    "group_of_71": Case([(1, 200), (8, 130), (9, 70)], 71, 1, 64),
    "group_of_130": Case([(1, 200), (2, 65), (11, 11)], 260, 2, 64),
    "decode_of_300_sequences": Case([(1, 1 + b * 7 % 90) for b in range(300)], 4, 2, 64, max_query_len=1),
    "mix_of_260_sequences": Case([(b % 13, b % 13 + b * 5 % 40) for b in range(260)], 2, 2, 64),
    "many_prefill_tiles": Case([(9 + b % 5, 14 + b % 7) for b in range(100)], 8, 8, 64),
    "many_decode_tiles": Case([(1, 9000), (2, 100), (1, 7001)], 8, 4, 64, 64),
    "mostly_idle": Case([(0, 0)] * 140 + [(1, 50), (20, 20)] + [(0, 7)] * 140),
    "only_padding": Case([(0, 0), (0, 9)], padding=3, return_lse=True),
    "block_size_1": Case(MIXED, block_size=1),
    "block_size_24": Case(MIXED, block_size=24),
    "block_size_1024": Case(MIXED, block_size=1024),
    "head_dim_8": Case(MIXED, head_dim=8),
}


def decode_only(case):
    return case.but(sequences=DECODE, max_query_len=1)


class ReferenceTest(unittest.TestCase):
    @each(MODELS)
    def test_model(self, case):
        check_attention(case)

    @each(MODELS)
    def test_model_decode(self, case):
        check_attention(decode_only(case))

    @each(OPTIONS)
    def test_option(self, option):
        check_attention(Case(MIXED, **option))

    @each(OPTIONS)
    def test_option_decode(self, option):
        check_attention(decode_only(Case(MIXED, **option)))

    @each(BOUNDARIES)
    def test_boundary(self, case):
        check_attention(case.but(gain=3))

    @each(BOUNDARIES)
    def test_every_visible_key_counts_once(self, case):
        check_attention(case.but(scale=0.0, return_lse=True, rotary_dim=0))

    @each([(dtype, cache, head_dim) for dtype in ATTENTION_DTYPES for cache in CACHES for head_dim in HEAD_DIMS])
    def test_dtypes(self, choice):
        dtype, cache, head_dim = choice
        case = Case([*MIXED, (80, 1500)], 4, 2, head_dim, dtype=dtype, cache_dtype=CACHES[cache], gain=2)
        check_attention(case)
        check_attention(decode_only(case))

    @each(CACHES)
    def test_every_option_at_once(self, cache_dtype):
        options = dict(rotary_dim=96, interleaved=True, positions="int64", scale=0.11, window=77, softcap=8.0)
        options |= dict(sinks=True, q_norm="float32", k_norm="float32", batch_invariant=True, return_lse=True)
        case = Case(MIXED, 6, 2, cache_dtype=cache_dtype, layout="separate", padding=3, **options)
        check_attention(case)
        check_attention(decode_only(case))

    def test_small_tensors_may_be_misaligned(self):
        case = Case(MIXED, positions="int32", sinks=True, q_norm="bfloat16", k_norm="float32")
        for step in (Step(case), Step(decode_only(case))):
            moved = {name: upload_misaligned(x) for name, x in step.tensors().items() if "cache" not in name}
            check(step, run_attention(step, **moved))


class SensitivityTest(unittest.TestCase):
    """The check itself must fail when the call is only slightly wrong."""

    CASE = Case(MIXED, window=100, softcap=30.0, sinks=True, gain=2)

    @each(["window", "softcap", "sinks", "scale", "interleaved"])
    def test_wrong_option(self, name):
        wrong = dict(window=99, softcap=None, sinks=None, scale=1.03 * 128**-0.5, interleaved=True)
        step = Step(self.CASE)
        result = run_attention(step, **{name: wrong[name]})
        self.assertRaises(AssertionError, check, step, result)

    def test_stray_write(self):
        step = Step(self.CASE)
        result = check_attention(step)
        result.value_cache[step.slots(1, np.array([300]))] = 0
        self.assertRaisesRegex(AssertionError, "other slots of value_cache", check, step, result)


class BehaviourTest(unittest.TestCase):
    def test_agrees_with_attention_written_in_paddle(self):
        step = Step(Case([(50, 90)], rotary_dim=0))
        result = run_attention(step)
        slots = step.slots(0, np.arange(90))
        q, k, v = (
            upload(x.astype(np.float32), CPU).transpose([1, 0, 2])
            for x in (step.q, result.key_cache[slots].repeat(4, axis=1), result.value_cache[slots].repeat(4, axis=1))
        )
        mask = upload(np.triu(np.full((50, 90), -np.inf, np.float32), 41), CPU)
        weights = paddle.nn.functional.softmax(paddle.matmul(q, k, transpose_y=True) * 128**-0.5 + mask)
        expected = wide(download(paddle.matmul(weights, v))).transpose(1, 0, 2)
        exact, _, plain, _ = attend(step, result, 0)
        assert_close(exact, expected, 1e-5, "the tests' own reference")
        self.assertIsNone(accuracy_fault(result.out.reshape(50, 8, 128), expected, plain))

    @each(CACHES)
    def test_chunks_and_decode_steps_fill_the_cache_as_one_prefill_does(self, cache_dtype):
        whole = Step(Case([(90, 90)], cache_dtype=cache_dtype))
        expected = run_attention(whole)
        tensors = {name: upload(x) for name, x in whole.tensors().items()}
        outputs = []
        for start, end in [(0, 33), (33, 80), (80, 87), (87, 88), (88, 89), (89, 90)]:
            tensors.update(query_offsets=upload(np.int32([0, end - start])), kv_lens=upload(np.int32([end])))
            out = ops.paged_attention(upload(whole.packed()[start:end]), **tensors, max_query_len=end - start)
            outputs.append(download(out))
        expected.out = np.concatenate(outputs)
        expected.key_cache, expected.value_cache = download(tensors["key_cache"]), download(tensors["value_cache"])
        check(whole, expected)

    @each({"prefill": (20, 84), "few_rows": (3, 67), "one_row": (1, 65), "long_context": (20, 8200)})
    def test_prefix_is_shared_within_a_step(self, reader):
        # The reader comes first in the batch, and its first 64 tokens are the ones that the other writes now.
        step = Step(Case([reader, (64, 64)]))
        step.block_tables[0, :4] = step.block_tables[1, :4]
        check_attention(step)

    def test_decode_reads_a_shared_prefix(self):
        step = Step(Case([(1, 70), (1, 65), (1, 100)], max_query_len=1))
        step.block_tables[1:, :4] = step.block_tables[0, :4]
        check_attention(step)

    @each([(cache, rows) for cache in ("fp8", "int8") for rows in (1, 9)])
    def test_8_bit_writes_round_to_even_and_saturate(self, choice):
        cache, rows = choice
        given, stored = {
            "fp8": ([17, 19, -17, 21, 448, 464, 1000, -1000], [16, 20, -16, 20, 448, 448, 448, -448]),
            "int8": ([0.5, 1.5, 2.5, -2.5, 127, 128, 1000, -1000], [0, 2, 2, -2, 127, 127, 127, -127]),
        }[cache]
        step = Step(Case([(rows, rows)], cache_dtype=CACHES[cache], rotary_dim=0, max_query_len=rows, gain=0.01))
        step.optional.update(k_scale=np.float32([0.25]), v_scale=np.float32([0.25]))
        step.k[:] = step.v[:] = np.tile(given, 16) * 0.25
        result = check_attention(step)
        for got in (result.key_cache, result.value_cache):
            assert_close(got[step.slots(0, np.arange(rows))], np.tile(stored, 16))

    def test_every_fp8_value_is_read_exactly(self):
        codes = np.arange(256, dtype=np.uint8).view(E4M3)
        values = np.nan_to_num(wide(codes)).reshape(2, 128)
        for dtype, rows in [("bfloat16", 1), ("float16", 1), ("bfloat16", 9), ("float16", 9)]:
            case = Case([(rows, 20)], 2, 2, dtype=dtype, cache_dtype=E4M3, window=1)
            with about(case):
                assert_close(run_attention(Step(case, values=lambda b, positions: values)).out, values.ravel())

    def test_scores_far_from_zero_neither_overflow_nor_vanish(self):
        for score in (-3000.0, 3000.0):
            case = Case([(20, 300), (1, 300)], rotary_dim=0, scale=score / 128, return_lse=True)
            result = run_attention(Step(case, query=1.0, values=lambda b, positions: np.full(1, 3.0)))
            with about(case):
                assert_close(result.out, 3, 3 * 2.0**-8)
                assert_close(result.lse, score + np.log([*range(281, 301), 300])[:, None], 0.01, "lse")

    def test_sink_of_minus_infinity_is_no_sink(self):
        step = Step(Case(MIXED, sinks=True, return_lse=True))
        step.optional["sinks"][:3] = [-np.inf, 100, -100]
        check_attention(step)

    def test_max_query_len_leaves_batch_invariant_bits_alone(self):
        case = Case(DECODE, batch_invariant=True)
        free, promised = (run_attention(Step(case.but(max_query_len=promise))) for promise in (None, 1))
        assert_same_bits(promised.key_cache, free.key_cache, "key_cache")
        assert_same_bits(promised.out, free.out, "out", "token column")
