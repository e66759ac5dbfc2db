"""Same inputs, same bits: under CUDA graph replay, and on streams that run at once.

On a device without graphs a replay is a second call, so the same inputs still get tested.
"""

import contextlib
import ctypes
import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support import COMPOSED, DEVICE, c_api, each, run_python
from support.attention import Case, Step, needle
from support.attention_check import check
from support.device import (
    GRAPHS,
    NAME,
    attention_arguments,
    attention_result,
    capture,
    capturing,
    download,
    ops,
    overwrite,
    paddle,
    run_attention,
    synchronize,
    upload,
)
from support.fp8 import Gemm
from support.numerics import E4M3, about, assert_close, assert_same_bits, make_rope_table, noise

MIXED = [(150, 200), (1, 3000), (0, 0), (5, 70)]


class GraphTest(unittest.TestCase):
    @each({"any_rows": None, "one_row": 1})
    def test_no_choice_is_frozen_at_capture(self, promise):
        arguments = attention_arguments(needle(Case([(1, 40000)], 4, 1, 64, 64, max_query_len=promise), 39990, 5))
        overwrite(arguments["kv_lens"], np.int32([8]))
        replay = capture(lambda: ops.paged_attention(**arguments))
        for length, expected in [(8, -1), (40000, 5), (8, -1)]:
            overwrite(arguments["kv_lens"], np.int32([length]))
            assert_close(download(replay()), expected, what=f"replay at length {length}")

    @each({"any_rows": None, "one_row": 1})
    def test_padding_writes_nothing(self, promise):
        step = Step(Case([(1, 20 * b + 1) for b in range(5)] + [(0, 7)] * 3, padding=3, max_query_len=promise))
        step.block_tables[5:] = step.block_tables[4]
        arguments = attention_arguments(step)
        overwrite(arguments["query_offsets"], np.arange(9, dtype=np.int32))
        replay = capture(lambda: ops.paged_attention(**arguments))
        overwrite(arguments["query_offsets"], step.query_offsets)
        check(step, attention_result(arguments, replay()))

    @each(
        {
            "tuned": Case(MIXED, return_lse=True),
            "portable": Case(MIXED, head_dim=80, block_size=12, cache_dtype=E4M3, window=500),
            "decode": Case([(1, 3000), (1, 17)], max_query_len=1),
        }
    )
    def test_replay_gives_the_bits_of_a_call(self, case):
        step = Step(case)
        eager = run_attention(step)
        arguments = attention_arguments(step)
        overwrite(arguments["query_offsets"], step.query_offsets * 0)
        replay = capture(lambda: ops.paged_attention(**arguments))
        assert_close(attention_result(arguments, replay()).out, 0, what=f"no rows in {case}")
        overwrite(arguments["query_offsets"], step.query_offsets)
        for attempt in range(3):
            result = attention_result(arguments, replay())
            assert_same_bits(result.out, eager.out, f"replay {attempt} of {case}", "token column")
        check(step, result)

    @each([1, 40, 300])
    def test_chain_of_fp8_ops(self, tokens):
        # Each kernel reads what the one before it wrote, the second GEMM its weight too: none may start too early.
        rng = np.random.default_rng(0)
        shapes = {"x": (tokens, 512), "norm": (512,), "up": (2048, 512), "down": (512, 1024)}
        inputs = {name: upload(noise(rng, shape, "bfloat16")) for name, shape in shapes.items()}
        positions, table = upload(np.arange(tokens)), upload(make_rope_table(tokens, 64))

        def layer(wait=lambda: None):
            def then(result):
                wait()
                return result

            up, up_scale = then(ops.quantize_fp8(inputs["up"]))
            x8, scale, total = then(ops.rms_norm_fp8(inputs["x"], inputs["norm"], residual=inputs["x"]))
            x8, scale = then(ops.swiglu_fp8(then(ops.fp8_gemm(x8, up, scale, up_scale))))
            down, down_scale = then(ops.quantize_fp8(inputs["down"]))
            out = then(ops.fp8_gemm(x8, down, scale, down_scale))
            heads = then(ops.rope(out.view([tokens, 8, 64]), positions, table))
            return total, out, ops.rope_(heads, positions, table)

        replay = capture(layer)
        for attempt in range(3):
            for name, shape in shapes.items():
                overwrite(inputs[name], noise(rng, shape, "bfloat16"))
            expected = [download(x) for x in layer(synchronize)]
            for how, results in (("replay", replay()), ("eager", layer())):
                for name, got, wanted in zip(("sum", "gemm", "rope"), results, expected, strict=True):
                    assert_same_bits(download(got), wanted, f"{name}, {how} {attempt}, {tokens} tokens")

    def test_graph_does_not_borrow_the_scratch_of_eager_calls(self):
        small, large = (attention_arguments(Step(Case([(rows, 3000)], max_query_len=rows))) for rows in (1, 8))
        with paddle.device.stream_guard(paddle.device.Stream()) if GRAPHS else contextlib.nullcontext():
            ops.paged_attention(**large)  # displaces whatever scratch is being kept
        ops.paged_attention(**small)
        replay = capture(lambda: ops.paged_attention(**small))
        ops.paged_attention(**large)  # frees the small call's, for these to take
        others = [upload(np.zeros(1 << 14, np.int32)) for _ in range(400)]
        replay()
        self.assertFalse(any(download(x).any() for x in others))

    @unittest.skipUnless(GRAPHS, "needs CUDA graphs")
    def test_graph_may_be_alive_at_exit(self):
        script = (
            "from support.device import capture, np, ops, upload; x = upload(np.ones((2, 8), np.float32)); "
            "replay = capture(lambda: ops.quantize_fp8(x)); print(replay()[1].shape[0])"
        )
        self.assertEqual(run_python("-c", script).split()[-1], "2")


@unittest.skipUnless(GRAPHS, "needs CUDA graphs")
class LaunchCountTest(unittest.TestCase):
    def launches(self, function):
        """Kernels, memsets and copies alike."""
        graph, count = ctypes.c_void_p(), ctypes.c_size_t()
        with capturing():
            function()
            stream = ctypes.c_void_p(paddle.device.current_stream().stream_base.raw_stream)
            status = ctypes.byref(ctypes.c_int())
            c_api.cuda("cuStreamGetCaptureInfo_v2", stream, status, None, ctypes.byref(graph), None, None)
            c_api.cuda("cuGraphGetNodes", graph, None, ctypes.byref(count))
        return count.value

    @each({"decode": (1, 2), "few_rows": (8, 3), "prefill": (9, 3)})
    def test_attention(self, choice):
        rows, expected = choice
        arguments = attention_arguments(Step(Case([(rows, 3000), (1, 17)], max_query_len=rows)))
        self.assertEqual(self.launches(lambda: ops.paged_attention(**arguments)), expected)

    @each([1, 64])
    def test_decoder_layer_of_llama_3_8b(self, tokens):
        attention = attention_arguments(Step(Case([(1, 20)] * tokens, 32, 8, max_query_len=1)))
        sizes = [(4096, 6144), (4096, 4096), (4096, 2 * 14336), (14336, 4096)]
        qkv, out, up, down = (ops.FP8Linear(*size, bias=False).to(dtype="bfloat16") for size in sizes)
        x, weight = upload(np.ones((tokens, 4096), "bfloat16")), upload(np.ones(4096, "bfloat16"))

        def layer():
            x8, scale, total = ops.rms_norm_fp8(x, weight, residual=x)
            attended = ops.paged_attention(**attention | {"qkv": qkv((x8, scale))})
            x8, scale, total = ops.rms_norm_fp8(out(attended), weight, residual=total)
            return down(ops.swiglu_fp8(up((x8, scale)))), total

        self.assertEqual(self.launches(layer), 10)


@unittest.skipUnless(DEVICE == "gpu", "only a GPU has streams")
class StreamTest(unittest.TestCase):
    def on_two_streams(self, calls, rounds):
        """The results of each call, run over and over on a stream of its own."""
        streams, results = [paddle.device.Stream() for _ in calls], [[] for _ in calls]
        synchronize()
        for _ in range(rounds):
            for stream, call, kept in zip(streams, calls, results, strict=True):
                with paddle.device.stream_guard(stream):
                    kept.append(call())
        synchronize()
        return [np.stack([download(x) for x in kept]) for kept in results]

    def on_two_threads(self, calls, rounds):
        """Likewise on one stream, where the launches of two calls can alternate."""

        def repeat(call):
            paddle.set_device(NAME)
            return [call() for _ in range(rounds)]

        with ThreadPoolExecutor(len(calls)) as pool:
            return [np.stack([download(x) for x in kept]) for kept in pool.map(repeat, calls)]

    @each({"streams": on_two_streams, "threads": on_two_threads})
    def test_attention_shares_no_scratch(self, run):
        # Long enough that a call is still running when the other one starts.
        case = Case([(1, 30000)], 64, 1, 64, 64, rotary_dim=0, max_query_len=1)
        steps = [Step(case, values=lambda b, positions, value=value: np.full(1, value)) for value in (1.0, 2.0)]
        calls = [lambda arguments=attention_arguments(step): ops.paged_attention(**arguments) for step in steps]  # noqa: B008
        for value, results in enumerate(run(self, calls, 2 if COMPOSED else 200), 1):
            assert_close(results, value, what=f"stream {value}", axes="round token column")

    def test_any_stream_gives_the_same_bits(self):
        arguments = attention_arguments(Step(Case(MIXED)))
        gemm = {name: upload(x) for name, x in Gemm(4, 512, 8192).tensors().items()}
        calls = [lambda: ops.paged_attention(**arguments), lambda: ops.fp8_gemm(**gemm)]
        for name, call in zip(("paged_attention", "fp8_gemm"), calls, strict=True):
            expected = download(call())
            for results in self.on_two_streams([call, call], 10):
                with about(name):
                    assert_same_bits(results, np.stack([expected] * 10), axes="round row column")


if __name__ == "__main__":
    unittest.main()
