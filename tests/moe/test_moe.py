"""moe against float64 and a layer of Paddle's own ops, and on routings that have broken other libraries."""

import copy
import unittest

import numpy as np
import pytest
from support import ATTENTION_DTYPES, CUDA_KERNELS, DEVICE, each, settings
from support.device import capture, download, ops, overwrite, paddle, upload, upload_misaligned, upload_with_gaps
from support.numerics import E4M3, assert_close, assert_same_bits, noise, wide

from .cases import arguments
from .reference import CHANNEL, Moe

FORMATS = {"plain": None, "channel": CHANNEL, "blocks": (32, 32)}


def run(case, **replacements):
    return download(ops.moe(**arguments(case) | replacements))


def check(case):
    out = run(case)
    case.check(out)
    return out


def changed(case, **arrays):
    other = copy.copy(case)
    vars(other).update(arrays)
    return other


class AccuracyTest(unittest.TestCase):
    @each([(dtype, name) for dtype in ATTENTION_DTYPES for name in FORMATS])
    def test_format(self, kind):
        for tokens in (1, 70):
            check(Moe(tokens, 3, 5, 160, 96, kind[0], FORMATS[kind[1]], skew=2))

    @each(
        {
            "short_last_blocks": Moe(9, 2, 3, 448, 288, scales=(128, 128)),
            "a_block_of_gate_and_up_rows": Moe(9, 2, 3, 128, 80, scales=(100, 64)),
            "one_block_of_rows": Moe(9, 2, 3, 128, 80, scales=(2**40, 128)),
            "shard_of_192": Moe(9, 2, 3, 256, 192, scales=(64, 64)),
            "shard_of_64": Moe(9, 2, 3, 256, 64, scales=(128, 64)),
            "scales_by_row_and_block": Moe(9, 2, 3, 576, 192, scales=(1, 64)),
        }
    )
    def test_blocks(self, case):
        check(case)

    @each(
        {
            "smallest": Moe(1, 1, 1, 16, 16),
            "most_experts": Moe(5, 40, 1024, 16, 16, scales=CHANNEL),
            "largest_top_k": Moe(2, 1024, 3, 32, 16),
            "widest_hidden": Moe(2, 2, 1, 65536, 16),
            "widest_inner": Moe(2, 2, 1, 16, 65536, scales=(128, 128)),
            "no_tokens": Moe(0),
        }
    )
    def test_limits(self, case):
        check(case)

    @each({"plain": None, "blocks": (32, 32)})
    def test_more_tokens_than_scratch_holds_at_once(self, scales):
        """Scratch has room for every slot, so a large top_k gives several chunks with little work."""
        check(Moe(50, 1024, 2, 2048, 16, scales=scales, absent=0.998))

    @each(FORMATS)
    def test_against_a_layer_of_paddles_ops(self, scales):
        case = Moe(24, 2, 6, 128, 96, "float16", scales)
        logits = noise(np.random.default_rng(0), (case.tokens, case.count))
        weights, experts = ops.moe_route(upload(logits), case.top_k)
        out = run(case, weights=weights, experts=experts)

        def on_cpu(array):
            return upload(array.astype(np.float32), paddle.CPUPlace())

        x, expected = on_cpu(case.x), 0
        scores, ids = paddle.nn.functional.softmax(on_cpu(logits)).topk(case.top_k)
        for expert in range(case.count):
            gate_up, down = map(on_cpu, case.matrices(expert))
            gate, up = paddle.matmul(x, gate_up, transpose_y=True).chunk(2, axis=1)
            share = (scores * (ids == expert).astype("float32")).sum(1, keepdim=True) / scores.sum(1, keepdim=True)
            expected = share * paddle.matmul(paddle.nn.functional.silu(gate) * up, down, transpose_y=True) + expected
        error = np.linalg.norm(wide(out) - expected.numpy()) / np.linalg.norm(expected.numpy())
        self.assertLess(error, 0.06 if scales else 1e-3)  # this layer does not quantise its activations

    @each(FORMATS)
    def test_the_bound_catches_a_lost_expert_and_a_wrong_scale(self, scales):
        case = Moe(32, 8, 8, 128, 64, scales=scales)
        case.experts[:] = np.arange(8)
        self.assertLess(case.shares_of_bound(run(case)).max(), 1)
        lost = changed(case, experts=np.where(case.experts == 5, -1, case.experts).astype(np.int32))
        self.assertGreater(np.median(case.shares_of_bound(run(lost))), 2)
        for name in ("gate_up_scale", "down_scale") if scales else ():
            good = getattr(case, name)
            neighbours = good.copy()
            neighbours[5] = np.roll(good[5], 1, axis=-1)  # of one expert in eight
            for wrong in (neighbours, good * np.float32(1.07)):
                self.assertGreater(np.median(case.shares_of_bound(run(changed(case, **{name: wrong})))), 1)


class RoutingTest(unittest.TestCase):
    @each(FORMATS)
    def test_empty_slots(self, scales):
        assert_close(check(Moe(5, scales=scales, absent=1)), 0)
        case = Moe(5, 3, scales=scales)
        case.experts[:, 1] = -1
        without = changed(case, experts=case.experts[:, ::2], weights=case.weights[:, ::2])
        without.check(check(case))

    @each([0, 4, 2**31 - 5])
    def test_ids_of_other_ranks_add_nothing(self, first_expert):
        check(Moe(40, 3, first_expert=first_expert, absent=0.5))

    def test_ids_do_not_wrap(self):
        """In 32 bits, INT32_MIN - INT32_MAX is 1."""
        case = Moe(2)
        case.first_expert, case.experts = 2**31 - 1, np.int32([[-(2**31), -(2**31) + 1], [2**31 - 1, -1]])
        assert_close(check(case)[0], 0)

    @each(FORMATS)
    def test_padding_may_hold_anything(self, scales):
        case = Moe(20, scales=scales)
        case.x[::3], case.weights[::3], case.experts[::3] = np.nan, np.inf, -1
        assert_close(check(case)[::3], 0)

    @each(FORMATS)
    @settings(FDOPS_CHECK="0")
    def test_nan_stays_in_its_token(self, scales):
        case = Moe(20, scales=scales)
        clean = run(case)
        case.x[7, 3] = np.nan
        out = run(case)
        self.assertTrue(np.isnan(wide(out[7])).all())
        assert_same_bits(np.delete(out, 7, axis=0), np.delete(clean, 7, axis=0))

    @each(FORMATS)
    def test_an_expert_with_no_tokens_may_hold_anything(self, scales):
        case = Moe(20, scales=scales, hidden=80)
        case.experts[case.experts == 1] = 2
        for name in case.tensors().keys() - {"x", "weights", "experts"}:
            getattr(case, name)[1] = np.nan
        check(case)

    @each(FORMATS)
    def test_repeated_ids(self, scales):
        case = changed(Moe(1, scales=scales), experts=np.int32([[2, 2]]), weights=np.float32([[0.25, 0.5]]))
        once = changed(case, experts=np.int32([[2]]), weights=np.float32([[0.75]]))
        assert_same_bits(check(case), check(once))

    @each(FORMATS)
    def test_all_tokens_on_one_expert(self, scales):
        case = Moe(4096, 1, 64, 32, 32, scales=scales)
        case.experts[:] = 41
        check(case)

    @each([(tokens, name) for tokens in (1, 150) for name in FORMATS])
    def test_misaligned_x(self, choice):
        case = Moe(choice[0], 2, 6, scales=FORMATS[choice[1]])
        case.check(run(case, x=upload_misaligned(case.x)))

    @each([(tokens, name) for tokens in (1, 150) for name in FORMATS])
    def test_graph_replays_on_another_routing(self, choice):
        case = Moe(choice[0], 2, 6, scales=FORMATS[choice[1]])
        tensors = arguments(case)
        replay = capture(lambda: ops.moe(**tensors))
        for seed, (case.skew, case.absent) in enumerate([(0, 0), (9, 0), (0, 1), (1, 0.7)]):
            case.route(np.random.default_rng(seed))
            overwrite(tensors["weights"], case.weights)
            overwrite(tensors["experts"], case.experts)
            out = download(replay()).copy()
            case.check(out)
            assert_same_bits(out, run(case))

    @unittest.skipUnless(CUDA_KERNELS, "its weights take 11 GB")
    def test_last_expert_beyond_32_bits_of_offset(self):
        case = Moe(3, 1, 1, 7168, 2048, scales=(128, 128), first_expert=255)
        tensors = arguments(case) | {"first_expert": 0}
        for name in ("gate_up", "down", "gate_up_scale", "down_scale"):
            array = getattr(case, name)
            words = paddle.empty([256, array.nbytes // 4], "float32")
            overwrite(words[255], array.view(np.float32).ravel())
            tensors[name] = words.view(tensors[name].dtype).view([256, *array.shape[1:]])
        case.check(download(ops.moe(**tensors)))


class CallTest(unittest.TestCase):
    @unittest.skipUnless(DEVICE == "cpu", "only the CPU has threads")
    @each(FORMATS)
    def test_threads_do_not_change_the_bits(self, scales):
        case = Moe(60, 2, 11, 256, 128, scales=scales, skew=1)
        with settings(FDOPS_NUM_THREADS="1"):
            expected = check(case)
        for threads in ("2", "3", "16"):
            with settings(FDOPS_NUM_THREADS=threads):
                assert_same_bits(run(case), expected)

    @settings(FDOPS_CHECK="1")
    def test_check_finds_nan(self):
        case = Moe(3, absent=0.3)
        check(case)
        case.experts[2], case.x[2, 0] = 0, np.nan
        with self.assertRaisesRegex(RuntimeError, r"moe: FDOPS_CHECK found NaN .* out\[2, 0\]"):
            run(case)

    def test_a_strided_weight_is_not_copied_silently(self):
        case = Moe(3)
        with pytest.warns(UserWarning, match="moe: down is copied on every call"):
            case.check(run(case, down=upload_with_gaps(case.down)))

    def test_messages_give_what_was_expected(self):
        case, plain = Moe(3, 2, 4, 448, 288, scales=(128, 128)), Moe(3)
        wrong = {
            r"gate_up_scale must have shape \[4, 5, 4\].*got \[4, 4, 4\]": changed(
                case, gate_up_scale=case.gate_up_scale[:, :4]
            ),
            r"down_scale must have shape \[4, 4, 3\]": changed(case, down_scale=case.down_scale.swapaxes(1, 2)),
            r"gate_up_scale must have shape \[4, 576\].*scale_block": changed(case, scale_block=None),
            r"down must have shape \[4, 448, 288\]": changed(case, down=case.down.swapaxes(1, 2)),
            "down_scale is required": changed(case, down_scale=None),
            "down_scale is for float8_e4m3fn weights only": changed(plain, down_scale=case.down_scale),
            "scale_block is for float8_e4m3fn weights only": changed(plain, scale_block=(1, 32)),
            "down must have dtype bfloat16": changed(plain, down=plain.down.astype(E4M3)),
            "hidden a multiple of 16": changed(plain, x=plain.x[:, :40]),
            "inner a multiple of 16": Moe(1, inner=24),
            "E from 1 to 1024": Moe(1, count=1025, hidden=16, inner=16),
            "top_k from 1 to 1024": Moe(1, 1025),
        }
        for message, call in wrong.items():
            with self.assertRaisesRegex((ValueError, TypeError), f"moe: .*{message}"):
                run(call)

    @unittest.skipUnless(CUDA_KERNELS, "these are CUDA's limits")
    def test_what_cuda_refuses(self):
        case = Moe(3)
        with self.assertRaisesRegex(ValueError, "moe: gate_up must be aligned to 16 bytes"):
            run(case, gate_up=upload_misaligned(case.gate_up))
        with self.assertRaisesRegex(TypeError, "moe: x must have dtype float16 or bfloat16"):
            run(Moe(3, dtype="float32"))
