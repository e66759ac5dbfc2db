"""Tuning files, the tune command, and every plan that it may pick."""

import contextlib
import io
import json
import os
import re
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from fastdeploy_ops import __main__
from fastdeploy_ops.cli import info, tune
from fastdeploy_ops.ops import gemm_tuning
from fastdeploy_ops.ops.gemm_tuning import Entry, Plan

import pytest
from support import CHECKING, CUDA_KERNELS, ROOT, c_api, each, run_python, settings
from support.device import NAME, PLACE, capture, download, ops, upload
from support.fp8 import Gemm
from support.numerics import E5M2, about

CARD, SMS = "NVIDIA H100 80GB HBM3", 132
EXAMPLE = re.search(r"```json\n(.*?)```", (ROOT / "docs/tuning.md").read_text("utf-8"), re.DOTALL)[1]
PLAN = Plan(128, 128, 0, 1, 1, 3, 1)  # which the built-in choice would not make for a few tokens
# A file of version 1 may name any of these as (rows, columns), so each must load in every release.
VERSION_1_TILES = [(64, columns) for columns in (16, 32, 48, 64, 80, 96)] + [(256, 128)]
VERSION_1_TILES += [(128, columns) for columns in (16, 48, 64, 80, 96, 128, 160, 192, 208)]
LATER_TILES = [(128, columns) for columns in (104, 112, 120, 136, 144, 152, 168, 176)]  # since 0.2.0
LATER_TILES += [(192, columns) for columns in (80, 96, 104, 112, 128)] + [(256, 96), (256, 112), (256, 120)]

needs_hopper = unittest.skipUnless(CUDA_KERNELS and info.backend(NAME) == "sm90", "only Hopper has plans")


def plan_in_use(m, n=4096, k=4096, card=CARD):
    return gemm_tuning.plans(card, SMS, m, n, k, 1)[0]


def plans_of(tile):
    for swapped in (0, 1):
        for sharing in [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 3), (1, 1, 8), (2, 1, 2), (2, 2, 2)]:
            # Columns that are no multiple of 16 can only be tokens, and two CTAs cannot halve their loads.
            if tile[1] % 16 and (not swapped or sharing[1] == 2):
                continue
            for ctas_per_sm in (1, 2) if tile[0] * tile[1] <= 128 * 64 else (1,):
                yield Plan(*(tile[::-1] if swapped else tile), swapped, *sharing, ctas_per_sm)


class WithFile(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name) / "tuning.json"
        self.addCleanup(gemm_tuning.load_from_environment)
        self.addCleanup(gemm_tuning.use, [])
        gemm_tuning.use([])

    def command(self, *words, **variables):
        """Its exit code and its output."""
        output = io.StringIO()
        with (
            settings(**{"FDOPS_TUNING_FILE": ""} | variables),
            mock.patch.object(sys, "argv", ["fastdeploy_ops", *map(str, words)]),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
        ):
            return __main__.main(), output.getvalue()

    def tune(self, *m):
        return self.command("tune", "--shapes", "256x1024", "--m", *m, "--output", self.path, FDOPS_CHECK="0")


@pytest.mark.host_only
class FileTest(WithFile):
    @each(["utf-8", "utf-8-sig", "utf-16"])
    def test_documented_example_loads(self, encoding):
        self.path.write_text(EXAMPLE, encoding, newline="\r\n")
        self.assertEqual(gemm_tuning.load(self.path), [Entry(CARD, 4096, 4096, 1, 16, Plan(16, 64, 1, 1, 1, 2, 2))])

    def test_every_plan_of_version_1_loads(self):
        plans = [plan for tile in VERSION_1_TILES + LATER_TILES for plan in plans_of(tile)]
        gemm_tuning.save(self.path, [Entry(CARD, 4096, 4096, m, m, plan) for m, plan in enumerate(plans, 1)])
        gemm_tuning.load(self.path)
        self.assertEqual([plan_in_use(m + 1) for m in range(len(plans))], plans)

    def test_entry_serves_its_card_and_shapes_only(self):
        gemm_tuning.use([Entry(CARD, 4096, 4096, 5, 9, PLAN), Entry("other", 4096, 4096, 1, 1, PLAN)])
        self.assertEqual([m for m in range(1, 20) if plan_in_use(m) == PLAN], [5, 6, 7, 8, 9])
        self.assertNotIn(PLAN, [plan_in_use(5, n=4088), plan_in_use(5, k=2048), plan_in_use(5, card="other")])
        with self.assertRaisesRegex(ValueError, f"FDOPS_TUNING_FILE was made for {CARD} and other, but .* is H20; add"):
            plan_in_use(5, card="H20")

    DAMAGE = {  # noqa: RUF012
        "empty": ("", "not valid JSON"),
        "cut_short": (EXAMPLE[:150], "not valid JSON"),
        "deeply_nested": ("[" * 100000, "not valid JSON"),
        "huge": (EXAMPLE + " " * gemm_tuning.MAX_BYTES, "larger than 16 MiB"),
        "other_json": ("[1]", 'lacks "format"'),
        "newer": (EXAMPLE.replace('"version": 1', '"version": 2'), "version 2, and this release reads version 1"),
        "no_cards": (EXAMPLE.replace('"cards"', '"card"'), '"cards" must hold'),
        "missing_field": (EXAMPLE.replace('"splits"', '"split"'), 'entry 1 of NVIDIA.* "splits"; got None'),
        "wraps_around": (EXAMPLE.replace('"splits": 2', f'"splits": {2**32 + 2}'), '"splits"; got 4294967298'),
        "unknown_tile": (EXAMPLE.replace('"tile_n": 64', '"tile_n": 65'), "M 1 to 16, N 4096, K 4096 .* cannot run"),
        "more_splits_than_k": (EXAMPLE.replace('"k": 4096', '"k": 128'), "cannot run"),
        "backwards": (EXAMPLE.replace('"first_m": 1', '"first_m": 17'), "out of range"),
        "overlap": (re.sub(r'\{"n".*?\}', r"\g<0>, \g<0>", EXAMPLE, flags=re.DOTALL), "overlaps"),
    }

    @each(DAMAGE)
    def test_damaged_file_is_explained_and_kept(self, damage):
        text, message = damage
        self.path.write_text(text)
        gemm_tuning.use([Entry(CARD, 4096, 4096, 1, 1, PLAN)])
        for code, output in (self.tune(1), self.command("check", FDOPS_TUNING_FILE=str(self.path))):
            self.assertEqual(code, 1)
            self.assertRegex(output, f"^error: cannot use the tuning file {re.escape(str(self.path))}: .*{message}")
        self.assertEqual(self.path.read_text(), text)
        self.assertEqual(plan_in_use(1), PLAN)

    @each(
        {
            "in_the_document": (EXAMPLE.replace('"version"', '"note": "mine", "version"'), 'unknown key "note"'),
            "in_an_entry": (EXAMPLE.replace('"splits"', '"stages": 4, "splits"'), 'unknown key "stages" in an entry'),
            "repeated_field": (EXAMPLE.replace('"splits"', '"splits": 1, "splits"'), 'repeated key "splits"'),
            "repeated_card": (EXAMPLE.replace('"cards": {', f'"cards": {{"{CARD}": [],'), f'repeated key "{CARD}"'),
        }
    )
    def test_ignored_key_is_named_and_kept(self, case):
        text, message = case
        self.path.write_text(text)
        with self.assertWarnsRegex(UserWarning, message):
            self.assertEqual([entry.plan for entry in gemm_tuning.load(self.path)], [Plan(16, 64, 1, 1, 1, 2, 2)])
        code, output = self.tune(1)
        self.assertEqual(code, 1)
        self.assertRegex(output, f"^error: cannot add to .* would lose .*{message}")
        self.assertEqual(self.path.read_text(), text)

    def test_four_processes_keep_every_entry(self):
        script = f"""if True:
            import multiprocessing, pathlib
            from fastdeploy_ops.ops.gemm_tuning import Entry, Plan, add

            def add_entries(card):
                start.wait()
                for m in range(1, 13):
                    add(pathlib.Path({str(self.path)!r}), Entry(card, 4096, 4096, m, m, {PLAN}))

            context = multiprocessing.get_context("fork")
            start = context.Barrier(4)
            with context.Pool(4) as pool:
                pool.map(add_entries, "ABCD", chunksize=1)
        """
        run_python("-c", script)
        self.assertEqual(len(gemm_tuning.load(self.path)), 48)
        self.assertEqual(list(self.path.parent.iterdir()), [self.path])

    def test_import_reads_the_variable(self):
        script = f"import fastdeploy_ops as ops; print(ops.ops.gemm_tuning.plans({CARD!r}, 132, 1, 4096, 4096, 1))"
        with self.assertRaisesRegex(AssertionError, "ValueError: .*No such file.* unset FDOPS_TUNING_FILE"):
            run_python("-c", script, FDOPS_TUNING_FILE=str(self.path))
        gemm_tuning.save(self.path, [Entry(CARD, 4096, 4096, 1, 1, PLAN)])
        self.assertIn(str(PLAN), run_python("-c", script, FDOPS_TUNING_FILE=str(self.path)))

    def test_failed_save_leaves_the_old_file(self):
        self.path.write_text(EXAMPLE)
        with mock.patch("os.fsync", side_effect=OSError("disk full")), self.assertRaises(OSError):
            gemm_tuning.save(self.path, [])
        self.assertEqual({path: path.read_text() for path in self.path.parent.iterdir()}, {self.path: EXAMPLE})


@pytest.mark.host_only
class BuiltInChoiceTest(WithFile):
    def test_any_shape_has_a_valid_plan(self):
        sizes = (1, 17, 129, 4096, 2**30)
        for sms in (1, 78, 132):
            shapes = [(m, n, k) for m in sizes for n in sizes for k in sizes if max(m * n, m * k, n * k) < 2**37]
            entries = [Entry(CARD, n, k, m, m, gemm_tuning.plans(CARD, sms, m, n, k, 1)[0]) for m, n, k in shapes]
            gemm_tuning.use(entries)
            self.assertEqual([plan_in_use(*shape) for shape in shapes], [entry.plan for entry in entries])
            gemm_tuning.use([])

    def test_few_tokens_keep_most_sms_reading(self):
        # 4096x4096 is faster on 64 SMs than split over 128.
        for n, k, least in [(1280, 8192, SMS / 2), (4096, 4096, 64), (4096, 14336, SMS / 2), (28672, 4096, SMS / 2)]:
            plan = plan_in_use(1, n, k)
            self.assertGreaterEqual(n / plan.tile_n * plan.splits, least, f"{plan} for {n}x{k}")


class CommandTest(WithFile):
    @contextlib.contextmanager
    def pretend(self, times):
        """A card on which a plan takes `times(its rank among the candidates)`. The GEMMs run on the device at hand."""
        card = tune.hopper_card() if info.backend(NAME) == "sm90" else None
        if CUDA_KERNELS and not card:
            self.skipTest("only Hopper has plans")
        self.card, self.sms = card or (CARD, SMS)
        self.candidates = {m: gemm_tuning.plans(self.card, self.sms, m, 256, 1024, 3) for m in (16, 20, 8)}

        def microseconds(calls):
            m = calls[0]().shape[0]
            plan = gemm_tuning.plans(self.card, self.sms, m, 256, 1024, 1)[0]
            return times(self.candidates[m].index(plan))

        replacements = {"hopper_card": lambda: (self.card, self.sms), "microseconds": microseconds}
        with mock.patch.multiple(tune, **replacements, CANDIDATES=3, MAX_COPIES=2):
            yield

    def test_picks_the_fastest_and_keeps_other_entries(self):
        other = Entry("A card", 256, 1024, 1, 99, PLAN)
        gemm_tuning.save(self.path, [other])
        with self.pretend([10, 12, 7].__getitem__):
            code, output = self.tune("1-20")
        self.assertEqual(code, 0, output)
        self.assertRegex(output, r"1/2 +256 +1024 +1-16 +10.0 +7.0\n +2/2 +256 +1024 +17-20 ")
        gemm_tuning.use([])
        with self.pretend([10, 9.99, 12].__getitem__):  # within the noise of the built-in plan
            self.assertEqual(self.tune(8)[0], 0)
        spans = [(1, 7, 16, 2), (8, 8, 8, 0), (9, 16, 16, 2), (17, 20, 20, 2)]
        tuned = [Entry(self.card, 256, 1024, first, last, self.candidates[m][rank]) for first, last, m, rank in spans]
        self.assertEqual(gemm_tuning.load(self.path), [other, *tuned])
        self.assertEqual(json.loads(self.path.read_text())["version"], 1)

    def test_backend_variable_is_restored(self):
        backend = info.backend(NAME)
        with self.pretend(float), settings(FDOPS_BACKEND=backend):
            tune.Tuner(self.card, self.sms, 256, 1024).tune(8, 8)
            self.assertEqual(os.environ.get("FDOPS_BACKEND"), backend)

    def test_graph_is_captured_on_the_current_device(self):
        with mock.patch("paddle.device.cuda.graphs.CUDAGraph") as graph, mock.patch("paddle.device.synchronize"):
            tune.microseconds([lambda: None])
        (place,) = graph.call_args.args
        self.assertEqual((type(place), str(place)), (type(PLACE), str(PLACE)))

    def test_wrong_result_stops_it(self):
        gemm, signs = tune.fp8_gemm, iter([1, 1, 1, 1, 1, -1])  # the reference, then three calls for each plan

        def faulty(*operands, x_scale, weight_scale):
            return gemm(*operands, x_scale * next(signs), weight_scale)

        with self.pretend(float), mock.patch.object(tune, "fp8_gemm", faulty):
            code, output = self.tune(8)
        self.assertEqual(code, 1)
        self.assertIn(f"{self.candidates[8][1]} gave a wrong result at M 8, N 256, K 1024", output)
        self.assertFalse(self.path.exists())

    @each(
        {
            "shape": ("--shapes 4096 --m 1 --output t", "--shapes takes .* NxK.*'4096'"),
            "zero": ("--shapes 8x8 --m 0-4 --output t", "--m takes positive .*'0-4'"),
            "backwards": ("--shapes 8x8 --m 9-4 --output t", "smaller end; got 9-4"),
            "too_large": ("--shapes 4096x8 --m 1-999999999 --output t", "at most 2147483648 elements"),
            "no_output": ("--shapes 8x8 --m 1", "--output or FDOPS_TUNING_FILE"),
            "no_folder": ("--shapes 8x8 --m 1 --output /no/such/folder/t", "folder is missing"),
        }
    )
    def test_bad_arguments(self, case):
        code, output = self.command("tune", *case[0].split(), FDOPS_CHECK="0")
        self.assertEqual(code, 1)
        self.assertRegex(output, f"^error: .*{case[1]}")

    @unittest.skipIf(CUDA_KERNELS, "this device may have plans")
    def test_needs_hopper(self):
        with mock.patch.object(tune, "best_device", lambda: "cpu"):
            self.assertRegex(self.tune(1)[1], "^error: only .* Hopper")

    @needs_hopper
    @unittest.skipIf(CHECKING, "FDOPS_CHECK rules out graphs")
    def test_on_the_card(self):
        code, output = self.tune(300)
        self.assertEqual(code, 0, output)
        self.assertEqual(
            [entry[:5] for entry in gemm_tuning.load(self.path)], [(tune.hopper_card()[0], 256, 1024, 300, 300)]
        )
        gemm = Gemm(300, 256, 1024)
        gemm.check(c_api.run_gemm(gemm))


@needs_hopper
class EveryPlanTest(WithFile):
    @each(VERSION_1_TILES)
    def test_tile(self, tile):
        card = tune.hopper_card()[0]
        few_tokens = Gemm(5, 75, 1100), Gemm(5, 72, 1100)  # TMA can store the second's rows
        for gemm in (*few_tokens, Gemm(300, 520, 1040, fast_accum=True), Gemm(270, 264, 1024, E5M2, "float16")):
            for plan in plans_of(tile):
                gemm_tuning.use([Entry(card, gemm.n, gemm.k, gemm.m, gemm.m, plan)])
                with about(plan):
                    gemm.check(c_api.run_gemm(gemm))

    @each(LATER_TILES)
    def test_later_tile(self, tile):
        card = tune.hopper_card()[0]
        for gemm in (Gemm(5, 75, 1100), Gemm(300, 520, 1040), Gemm(2000, 2600, 1024, out_dtype="float16")):
            plans = list(plans_of(tile))
            for plan in plans if gemm.m < 2000 else [plan for plan in plans if plan.splits == 1 == plan.cluster_n]:
                gemm_tuning.use([Entry(card, gemm.n, gemm.k, gemm.m, gemm.m, plan)])
                with about(plan):
                    gemm.check(c_api.run_gemm(gemm))

    @unittest.skipIf(CHECKING, "FDOPS_CHECK rules out graphs")
    def test_pairs_outlive_each_others_messages(self):
        # Small tiles end soon after their last release, which the other CTAs' loads can hold up. A CTA that did not
        # wait for it faulted about once in 10,000 calls.
        gemm = Gemm(64, 24576, 2048)
        tensors = {name: upload(x) for name, x in gemm.tensors().items()}

        def calls():
            for _ in range(99):
                ops.fp8_gemm(**tensors)
            return ops.fp8_gemm(**tensors)

        for tile_n in (48, 64, 80, 96):
            gemm_tuning.use([Entry(tune.hopper_card()[0], gemm.n, gemm.k, 64, 64, Plan(64, tile_n, 0, 1, 2, 1, 2))])
            replay = capture(calls)
            for _ in range(100):
                out = replay()
            gemm.check(download(out))

    def test_file_for_another_card(self):
        gemm_tuning.use([Entry("A card", 8, 16, 1, 1, Plan(16, 64, 1, 1, 1, 1, 1))])
        with self.assertRaisesRegex(AssertionError, "made for A card, but this card is NVIDIA"):
            c_api.run_gemm(Gemm(2, 8, 16))
