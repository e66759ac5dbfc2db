"""A registered op that has been released never changes, since saved models name it and its arguments in order."""

import unittest

import fastdeploy_ops  # noqa: F401

import pytest
from paddle.base.framework import get_all_op_protos
from paddle.base.proto.framework_pb2 import AttrType
from support import each

LISTS = "encoder_batch_map decoder_batch_map encoder_batch_idx decoder_batch_idx encoder_seq_lod decoder_context_len"
LISTS += " decoder_context_len_cache"

# Version 0.1.0's inputs, attributes and outputs. A question mark follows an optional input.
RELEASED = {
    "paged_attention": (
        "qkv k? v? key_cache value_cache block_tables query_offsets kv_lens rope_table? positions? sinks? q_norm? "
        "k_norm? k_scale? v_scale?",
        "return_lse:boolean interleaved:boolean causal:boolean batch_invariant:boolean has_scale:boolean scale:float "
        "softcap:float norm_eps:float window:long max_query_len:long",
        "out lse key_cache_out value_cache_out",
    ),
    "block_attn": (
        "qkv key_cache value_cache rotary_embs block_tables k_scale? v_scale? enc_batch dec_batch total_enc_len "
        "encoder_seq_lod encoder_batch_map decoder_context_len decoder_batch_map",
        "pos_emb_type:string rope_3d:boolean in_graph:boolean",
        "out key_cache_out value_cache_out",
    ),
    "get_infer_param": (
        "seq_lens_encoder seq_lens_decoder",
        "",
        f"{LISTS} {LISTS.replace(' ', '_cpu ')}_cpu enc_batch dec_batch total_enc_len",
    ),
    "rope": ("x positions table", "interleaved:boolean", "out"),
    "rope_in_place": ("x positions table", "interleaved:boolean shape:longs strides:longs", "out"),
    "quantize_fp8": ("x scale?", "", "out out_scale"),
    "rms_norm_fp8": ("x weight residual?", "eps:float", "out out_scale out_sum"),
    "swiglu_fp8": ("x", "", "out out_scale"),
    "fp8_gemm": (
        "x weight x_scale weight_scale bias?",
        "out_dtype:string fast_accum:boolean weight_as_bytes:boolean",
        "out",
    ),
    "per_channel_fp8_fp8_half_gemm_fused": (
        "x y scalar_scale channel_scale bias?",
        "output_dtype:string transpose_x:boolean transpose_y:boolean",
        "out",
    ),
}

# Version 0.2.0 added these.
BLOCK = "scale_block_rows:long scale_block_columns:long"
RELEASED |= {
    "paged_attention_sharing_prefixes": RELEASED["paged_attention"],
    "attention": (
        "q k v query_offsets key_offsets?",
        "return_lse:boolean causal:boolean has_scale:boolean scale:float",
        "out lse",
    ),
    "latent_attention": (
        "q kv kv_up cache block_tables query_offsets kv_lens kv_norm? rope_table? positions? cache_scale?",
        "interleaved:boolean has_scale:boolean scale:float norm_eps:float max_query_len:long",
        "out cache_out",
    ),
    "slot_lengths": ("rows cached", "", "query_offsets kv_lens"),
    "quantize_fp8_blocks": ("x scale?", BLOCK, "out out_scale"),
    "rms_norm_fp8_blocks": ("x weight residual?", f"eps:float {BLOCK}", "out out_scale out_sum"),
    "swiglu_fp8_blocks": ("x", BLOCK, "out out_scale"),
    "fp8_gemm_blocks": (
        "x weight x_scale weight_scale bias?",
        f"out_dtype:string fast_accum:boolean weight_as_bytes:boolean {BLOCK}",
        "out",
    ),
    "rms_norm": ("x weight residual?", "eps:float", "out out_sum"),
    "swiglu": ("x", "", "out"),
    "linear": ("x weight bias?", "out_dtype:string", "out"),
    "moe_route": (
        "logits bias?",
        "top_k:long sigmoid:boolean groups:long top_groups:long normalize:boolean scale:float",
        "weights experts",
    ),
    "moe": ("x weights experts gate_up down gate_up_scale? down_scale?", f"{BLOCK} first_expert:long", "out"),
    "take_rows": ("x rows", "", "out"),
    "sample": (
        "logits seeds steps temperatures? top_ks? top_ps? min_ps?",
        "temperature:float top_k:long top_p:float min_p:float",
        "out",
    ),
}


@pytest.mark.host_only
class RegisteredOpsTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.registered = {op.type: op for op in get_all_op_protos()}

    @each(list(RELEASED))
    def test_is_as_released(self, name):
        op = self.registered[f"fdops_{name}"]
        inputs = [x.name.replace("@OPTIONAL", "?") for x in op.inputs]
        attributes = [f"{x.name}:{AttrType.Name(x.type).lower()}" for x in op.attrs if not x.extra]  # Paddle adds those
        outputs = [x.name for x in op.outputs]
        self.assertEqual((inputs, attributes, outputs), tuple(names.split() for names in RELEASED[name]))
