"""The batches that the attention suites share, our call on them, and their float32 reference."""

import itertools
import math
import os
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import fastdeploy_ops as ops

import torch

from . import Times, gpu, wanted

HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE = 32, 8, 128, 64
ERROR_BOUND = 1e-2  # relative L2; rounding Q, the probabilities and the output to bfloat16 makes about 3e-3
CHECKED_ROWS = 64  # the last ones, of the first, the last and the longest sequence
CACHE_SCALES = {torch.bfloat16: 1.0, torch.float8_e4m3fn: 1 / 64, torch.int8: 1 / 32}

_rng = random.Random(0)
RAGGED64 = _rng.sample([32768, 8192, 8192, 8192, *(_rng.randint(128, 2048) for _ in range(60))], 64)

Call = Callable[[int], Any]  # attends with input set i, and returns the result


def int32(values: Sequence[Any]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def offsets(counts: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(counts)]


class Batch:
    """Sequences with `rows` new tokens each, in several sets of tensors that share one shuffled table."""

    def __init__(self, rows: Sequence[int], lengths: Sequence[int], cache_dtype: torch.dtype = torch.bfloat16) -> None:
        self.rows, self.lengths, self.cache_dtype = list(rows), list(lengths), cache_dtype
        self.row_offsets = offsets(rows)
        self.cache_bytes = 2 * sum(lengths) * KV_HEADS * HEAD_DIM * cache_dtype.itemsize
        self.sets = gpu.input_sets(self.cache_bytes + 4 * sum(rows) * HEADS * HEAD_DIM)

        counts = [math.ceil(length / BLOCK_SIZE) for length in lengths]
        shuffled = random.Random(1).sample(range(sum(counts)), sum(counts))
        self.blocks = [shuffled[begin:end] for begin, end in itertools.pairwise(offsets(counts))]
        self.table = int32([blocks + [0] * (max(counts) - len(blocks)) for blocks in self.blocks])
        self.metadata = [gpu.to_paddle(t) for t in (self.table, int32(self.row_offsets), int32(self.lengths))]
        self.options = {"rope_table": ops.rope_table(max(lengths), HEAD_DIM), "max_query_len": max(rows)}
        if cache_dtype != torch.bfloat16:
            scale = gpu.to_paddle(torch.full((KV_HEADS,), CACHE_SCALES[cache_dtype], device="cuda"))
            self.options |= {"k_scale": scale, "v_scale": scale}

        def cache() -> torch.Tensor:
            return self.stored(gpu.random(len(shuffled), KV_HEADS, BLOCK_SIZE, HEAD_DIM))

        self.inputs = [
            [gpu.to_paddle(t) for t in (gpu.random(sum(rows), (HEADS + 2 * KV_HEADS) * HEAD_DIM), cache(), cache())]
            for _ in range(self.sets)
        ]
        self.caches = [(gpu.to_torch(keys), gpu.to_torch(values)) for _, keys, values in self.inputs]

    def stored(self, values: torch.Tensor) -> torch.Tensor:
        scaled = values / CACHE_SCALES[self.cache_dtype]
        return (scaled.round().clamp(-127, 127) if self.cache_dtype == torch.int8 else scaled).to(self.cache_dtype)

    def ours(self, index: int) -> Any:
        return ops.paged_attention(*self.inputs[index], *self.metadata, **self.options)

    def ours_portable(self, index: int) -> Any:
        with mock.patch.dict(os.environ, FDOPS_BACKEND="sm80"):
            return self.ours(index)

    def rotated(self, index: int) -> tuple[torch.Tensor, ...]:
        """The new Q, K and V in float32, each [tokens, its heads, HEAD_DIM]."""
        positions = int32(
            [p for rows, end in zip(self.rows, self.lengths, strict=True) for p in range(end - rows, end)]
        )
        cos, sin = gpu.to_torch(self.options["rope_table"])[:, positions, None]
        qkv = gpu.to_torch(self.inputs[index][0]).view(len(positions), -1, HEAD_DIM).float()
        a, b = qkv[:, :-KV_HEADS].chunk(2, dim=-1)
        qk = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
        return qk[:, :HEADS], qk[:, HEADS:], qkv[:, -KV_HEADS:]

    def unpaged(self, cache: torch.Tensor, sequences: slice) -> torch.Tensor:
        """[sequences, the table's width in keys, KV_HEADS, HEAD_DIM]"""
        return cache.view(torch.uint8)[self.table[sequences]].view(cache.dtype).transpose(2, 3).flatten(1, 2)

    def reference(self) -> tuple[list[int], torch.Tensor]:
        """Some rows of the result for set 0, and which they are."""
        q, *new = self.rotated(0)
        checked: list[int] = []
        results = []
        for b in {0, len(self.rows) - 1, self.lengths.index(max(self.lengths))}:
            begin, end, length = self.row_offsets[b], self.row_offsets[b + 1], self.lengths[b]
            old = (self.unpaged(cache, slice(b, b + 1))[0, : length - (end - begin)] for cache in self.caches[0])
            k, v = (
                torch.cat([cached.float(), self.stored(fresh[begin:end]).float()]) * CACHE_SCALES[self.cache_dtype]
                for cached, fresh in zip(old, new, strict=True)
            )
            rows = range(max(begin, end - CHECKED_ROWS), end)
            scores = torch.einsum("rhgd,khd->hgrk", q[rows.start : end].unflatten(1, (KV_HEADS, -1)), k)
            hidden = torch.ones(len(rows), length, dtype=torch.bool, device="cuda").triu(length - len(rows) + 1)
            weights = (scores / math.sqrt(HEAD_DIM)).masked_fill(hidden, -math.inf).softmax(-1)
            results.append(torch.einsum("hgrk,khd->rhgd", weights, v).flatten(1))
            checked += rows
        return checked, torch.cat(results)

    def measure(self, contenders: Mapping[str, Callable[["Batch"], Call]], name: str = "ours") -> Times:
        """Checks and times our call and the contenders' on this batch. Ours fills in the caches that they read."""
        rows, reference = self.reference()
        for index in range(self.sets):
            self.ours(index)
        calls = {name: self.ours} | {who: prepare(self) for who, prepare in contenders.items() if wanted(who)}
        for who, call in calls.items():
            result = call(0)
            result = result if isinstance(result, torch.Tensor) else gpu.to_torch(result)
            gpu.check(who, result.reshape(sum(self.rows), -1)[rows], reference, ERROR_BOUND)
        return gpu.time_calls(calls, self.sets)


def portable(batch: Batch) -> Call:
    return batch.ours_portable
