"""Paged attention and FP8 operators for LLM inference on PaddlePaddle."""

import sys

from ._runtime.library import register_ops
from .ops.gemm_tuning import load_from_environment

__version__ = "0.2.0"
__all__ = [
    "FP8Linear",
    "attention",
    "best_device",
    "block_attn",
    "fp8_gemm",
    "get_infer_param",
    "latent_attention",
    "linear",
    "moe",
    "moe_route",
    "paged_attention",
    "per_channel_fp8_fp8_half_gemm_fused",
    "quantize_fp8",
    "rms_norm",
    "rms_norm_fp8",
    "rope",
    "rope_",
    "rope_table",
    "sample",
    "swiglu",
    "swiglu_fp8",
    "take_rows",
]

# Python imports this file on its way to `python -m fastdeploy_ops`, which must run on a broken install too.
_AS_COMMAND = sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __name__

try:
    register_ops()
except ImportError:
    if not _AS_COMMAND:
        raise
else:
    from ._runtime.devices import best_device
    from .compat.attention import block_attn, get_infer_param
    from .compat.gemm import per_channel_fp8_fp8_half_gemm_fused
    from .layers import FP8Linear
    from .ops.attention import attention, paged_attention
    from .ops.gemm import fp8_gemm, linear
    from .ops.latent_attention import latent_attention
    from .ops.moe import moe
    from .ops.rope import rope, rope_
    from .ops.rope_table import rope_table
    from .ops.route import moe_route
    from .ops.rowwise import quantize_fp8, rms_norm, rms_norm_fp8, swiglu, swiglu_fp8
    from .ops.sample import sample
    from .ops.take_rows import take_rows

    if not _AS_COMMAND:
        load_from_environment()
