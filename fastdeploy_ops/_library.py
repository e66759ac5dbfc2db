"""The compiled libraries: where they are, what they were built for, and loading them."""

import ctypes
import functools
import json
from pathlib import Path
from typing import Any

from ._paddle import import_paddle

FOLDER = Path(__file__).resolve().parent / "lib"
PLUGIN = FOLDER / "plugin" / "libfdops_cuda_plugin.so"


def build_record() -> dict[str, Any]:
    try:
        return json.loads((FOLDER / "build.json").read_text(encoding="utf-8"))
    except FileNotFoundError:
        raise ImportError(
            f"fastdeploy_ops in {FOLDER.parent} has not been built. Run `python setup_ops.py build_ext --inplace` in "
            "the checkout, or start Python in another folder if you meant to use an installed copy."
        ) from None


@functools.cache
def c_library() -> ctypes.CDLL:
    """The C interface. It needs no Paddle."""
    return ctypes.CDLL(str(FOLDER / "libfdops.so"))


@functools.cache
def register_ops() -> None:
    version, built_for = import_paddle().__version__, build_record()["paddle"]
    # Loading it on another version can kill the process: Paddle's C++ interface is not stable.
    if version != built_for:
        raise ImportError(
            f"fastdeploy_ops was built for Paddle {built_for}, but Paddle {version} is installed. Install Paddle "
            f"{built_for}, or rebuild with `pip install --no-build-isolation .` in the fastdeploy_ops checkout."
        )
    from paddle.base import core

    library = str(FOLDER / "libfdops_paddle.so")
    try:
        ctypes.CDLL(library)  # unlike Paddle's loader, this reports a missing symbol now instead of dying of it later
    except OSError as error:
        raise ImportError(f"fastdeploy_ops cannot load its library ({error}). Rebuild it on this system.") from error
    core.load_op_meta_info_and_register_op(library)
