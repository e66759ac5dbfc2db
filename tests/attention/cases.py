"""The cases of paged_attention for the tests that all ops share."""

import numpy as np
from support.attention import Case, Step
from support.calls import SINGLE, Call
from support.device import PLACE, attention_arguments, ops, paddle, run_attention
from support.models import HEAD_DIM, Model, by_name, random, spec
from support.numerics import E4M3

HEADS, KV_HEADS, BLOCK_SIZE = 4, 2, 4
CACHE = (9, KV_HEADS, BLOCK_SIZE, HEAD_DIM)
TABLES = np.int32([[7, 2, 4], [0, 5, 8], [3, 1, 6]])


def attention():
    options = dict(positions="int32", sinks=True, q_norm="float32", k_norm="float32", cache_dtype="int8")
    options |= dict(scale=0.2, window=20, softcap=9.0, max_query_len=10)
    return attention_arguments(Step(Case([(10, 30), (1, 7), (2, 2)], 4, 2, 16, 4, "float16", **options)))


def separate_attention():
    arguments = attention_arguments(Step(Case([(3, 9), (1, 7)], 4, 2, 16, 4, layout="separate")))
    return dict(zip("qkv", arguments.pop("qkv"), strict=True)) | arguments


def separate(q, k, v, **rest):
    return ops.paged_attention((q, k, v), **rest)


BAD_VALUES = {
    "scale": [np.nan, np.inf, 1e300],
    "window": [0, -1, 2**70],
    "softcap": [0.0, -1.0, np.nan, np.inf],
    "norm_eps": [-1.0, np.nan],
    "max_query_len": [0, -1],
}
OTHER_TABLES = [r"rope_table 2,\d+,\d+", r"block_tables [23],\d+"]
CALLS = {
    "paged_attention": Call(
        ops.paged_attention,
        attention,
        bad_values=BAD_VALUES,
        other_shapes=[*OTHER_TABLES, f"[kv]_scale (2,1|{SINGLE})", r"qkv \d+,\d+"],
        any_strides=("rope_table",),
        has_metadata=True,
    ),
    "separate": Call(
        separate,
        separate_attention,
        op="paged_attention",
        bad_values=BAD_VALUES,
        other_shapes=[*OTHER_TABLES, "rope_table 2,2,9,8", r"q 4,\d+,16"],  # four axes: a table per sequence
        known_as={"q": "qkv"},
        any_strides=("rope_table",),
    ),
}
BAD_CALLS = {"paged_attention": lambda a, b: ops.paged_attention(a, b, a, b, b, b, return_lse=True)}


class Attention(Model):
    SPECS = [spec(None, (HEADS + 2 * KV_HEADS) * HEAD_DIM), spec(None, None, dtype="int32")]
    SPECS += [spec(None, dtype="int32"), spec(None, dtype="int32")]

    def __init__(self, dtype="float16", **buffers):
        super().__init__(key_cache=np.zeros(CACHE, dtype), value_cache=np.zeros(CACHE, dtype), **buffers)

    @staticmethod
    def inputs(new, cached):
        qkv = random(sum(new), (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        return qkv, TABLES[: len(new)], np.cumsum([0, *new], dtype=np.int32), np.int32(new) + np.int32(cached)

    def forward(self, qkv, tables, offsets, lengths):
        caches = self.key_cache, self.value_cache
        return [ops.paged_attention(qkv, *caches, tables, offsets, lengths, rope_table=self.table)]


class AttentionOptions(Attention):
    SPECS = [*(spec(None, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)), *Attention.SPECS[1:]]

    def __init__(self):
        scale, sinks = np.float32([0.03, 0.05]), random(HEADS, dtype="float32")
        super().__init__("int8", scale=scale, sinks=sinks, norm=random(HEAD_DIM))

    @staticmethod
    def inputs(new, cached):
        qkv, *metadata = Attention.inputs(new, cached)
        return *np.split(qkv.reshape(len(qkv), -1, HEAD_DIM), [HEADS, HEADS + KV_HEADS], axis=1), *metadata

    def forward(self, q, k, v, tables, offsets, lengths):
        return ops.paged_attention(
            (q, k, v),
            self.key_cache,
            self.value_cache,
            tables,
            offsets,
            lengths,
            k_scale=self.scale,
            v_scale=self.scale,
            sinks=self.sinks,
            k_norm=self.norm,
            scale=0.3,
            window=5,
            softcap=20,
            return_lse=True,
        )


class SharedPrefixes(Attention):
    """This option has a registered op of its own."""

    def forward(self, qkv, tables, offsets, lengths):
        caches = self.key_cache, self.value_cache
        return [ops.paged_attention(qkv, *caches, tables, offsets, lengths, share_prefixes=True)]


class TwoChunks(Attention):
    """The first call is there for its writes alone, which the second reads."""

    SPECS = [*Attention.SPECS, spec(None, dtype="int32")]

    @staticmethod
    def inputs(new, cached):
        return *Attention.inputs(new, cached), 2 * np.int32(new) + np.int32(cached)

    def forward(self, qkv, tables, offsets, lengths, longer):
        ops.paged_attention(qkv, self.key_cache, self.value_cache, tables, offsets, lengths)
        return [ops.paged_attention(qkv, self.key_cache, self.value_cache, tables, offsets, longer)]


class Loop(Attention):
    """Decodes in a loop whose length is data, and once more after it."""

    TRACEABLE = False

    def forward(self, qkv, tables, offsets, lengths):
        step, total = paddle.zeros([], "int32"), paddle.zeros([], "float32")
        while step < lengths[0] % 3:
            out = ops.paged_attention(qkv, self.key_cache, self.value_cache, tables, offsets, lengths + step)
            step, total = step + 1, total + out.astype("float32").max()
        return ops.paged_attention(qkv, self.key_cache, self.value_cache, tables, offsets, lengths + step), total + 1


class OnlyWrites(Attention):
    """Its last write shows only in the next call's result, so it has to be saved unpruned."""

    PRUNABLE = False

    def forward(self, qkv, tables, offsets, lengths):
        arguments = qkv, self.key_cache, self.value_cache, tables, offsets, lengths
        out = ops.paged_attention(*arguments)
        ops.paged_attention(*arguments, rope_table=self.table)
        return [out]


MODELS = by_name(Attention, AttentionOptions, SharedPrefixes, TwoChunks, OnlyWrites)
if not PLACE.is_custom_place():  # under the plugin, Paddle's own ops answer on the CPU
    MODELS |= by_name(Loop)


def take_every_composed_path():
    options = dict(window=100, softcap=5.0, sinks=True, q_norm="float32", k_norm="float32", return_lse=True, padding=1)
    for dtype in ("bfloat16", "float16"):
        for cache_dtype in (None, E4M3, "int8"):
            run_attention(Step(Case([(9, 600), (1, 5), (1, 9)], dtype=dtype, cache_dtype=cache_dtype, **options)))
