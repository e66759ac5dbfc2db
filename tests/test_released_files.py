"""Models and state dicts that a release saved still open whole. Tuning files are in test_tuning.py.

Saving and loading with one build cannot notice that an op, an attribute or a state key was renamed. The archives can,
so they are never rewritten. A release that adds to what is saved gets one of its own, made on the oldest Paddle:

    PYTHONPATH=. python tests/test_released_files.py --save
"""

import re
import shutil
import sys
import tempfile
import unittest
import zipfile

from layout.test_registered_ops import RELEASED
from support import DEVICE, ROOT, each
from support.device import ops, paddle
from test_static_graphs import MODELS, assert_like_eager, on_arrays, predictor

SAVED = {"0.1.0": ["Attention", "AttentionOptions", "BlockAttn", "Rope", "Fp8"]}
SAVED["0.2.0"] = [*SAVED["0.1.0"], "SharedPrefixes", "DenseAttention", "LatentAttention", "BlockScales", "SixteenBit"]
SAVED["0.2.0"] += ["Experts", "Sample", "SlotLengths", "TakeRows"]


def archive(version):
    return ROOT / "tests" / "data" / f"saved_by_{version}.zip"


def save():
    target = archive(ops.__version__)
    if target.exists():
        raise SystemExit(f"{target} exists, and users may have files like those in it")
    with tempfile.TemporaryDirectory() as folder:
        for name in SAVED[ops.__version__]:
            paddle.save(MODELS[name]().state_dict(), f"{folder}/{name}.pdparams")
            paddle.jit.save(MODELS[name](), f"{folder}/{name}", input_spec=MODELS[name].SPECS)
        shutil.make_archive(target.with_suffix(""), "zip", folder)


@unittest.skipUnless(DEVICE == "cpu", "they were saved for the CPU")
class ReleasedFilesTest(unittest.TestCase):
    @each([(version, name) for version, names in SAVED.items() for name in names])
    def test_saved_model_equals_a_layer_with_its_state(self, saved):
        version, name = saved
        with tempfile.TemporaryDirectory() as folder:
            shutil.unpack_archive(archive(version), folder)
            for load in (paddle.jit.load, predictor):
                layer = MODELS[name]()
                self.assertEqual(layer.set_state_dict(paddle.load(f"{folder}/{name}.pdparams")), ([], []))
                assert_like_eager(layer, on_arrays(load(f"{folder}/{name}")))

    def test_every_released_op_is_in_a_saved_model(self):
        saved = set()
        for version in SAVED:
            with zipfile.ZipFile(archive(version)) as files:
                programs = [files.read(f"{name}.json").decode() for name in SAVED[version]]
            # Paddle adds an underscore to the name of an op that writes in place.
            saved |= set(re.findall(r'fdops_(\w+?)_?"', "".join(programs)))
        self.assertEqual(saved, set(RELEASED))


if __name__ == "__main__":
    save() if sys.argv[1:] == ["--save"] else unittest.main()
