"""A decode step through one FP8 decoder layer of Llama 3 8B's shape, against the same layer in torch.

torch_stack is cuBLASLt's row-wise GEMM, cuDNN's paged attention, and torch.compile for what lies between them.
"""

import functools
from collections.abc import Callable
from typing import Any

import fastdeploy_ops as ops

import torch

from . import Cases, Times, gpu, peers, wanted
from .paged import BLOCK_SIZE, HEAD_DIM, HEADS, KV_HEADS, Batch

HIDDEN, INTERMEDIATE, CONTEXT, EPS = 4096, 14336, 2048, 1e-6
# N, K and gain. The second gain makes attention count for as much as the residual, so that the check sees it.
LINEARS = {
    "qkv": ((HEADS + 2 * KV_HEADS) * HEAD_DIM, HIDDEN, 1),
    "out": (HIDDEN, HEADS * HEAD_DIM, 32),
    "up": (2 * INTERMEDIATE, HIDDEN, 1),
    "down": (HIDDEN, INTERMEDIATE, 1),
}
SETS = 2  # the weights of one are already four times an H100's L2
ERROR_BOUND = 0.1  # against a reference that does not quantise the activations; doing so four times costs about 0.06

Tensor = torch.Tensor


def norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    values = total.float()
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + EPS) * weight, total


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


def norm_and_quantize(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    normed, total = norm(x, residual, weight)
    return *quantize(normed), total


def swiglu_and_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(swiglu(x))


def rotate_and_append(qkv: Tensor, keys: Tensor, values: Tensor, table: Tensor, angles: Tensor, at: Tensor) -> Tensor:
    """Writes the new K and V at the positions `at`, and returns Q."""
    heads = qkv.view(len(qkv), -1, HEAD_DIM)
    cos, sin = angles[0, at, None], angles[1, at, None]
    a, b = heads[:, :-KV_HEADS].float().chunk(2, dim=-1)
    qk = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(keys.dtype)
    blocks, slots = table.gather(1, at[:, None] // BLOCK_SIZE)[:, 0].long(), at % BLOCK_SIZE
    keys[blocks, :, slots] = qk[:, HEADS:]
    values[blocks, :, slots] = heads[:, -KV_HEADS:].to(values.dtype)
    return qk[:, :HEADS].contiguous()


class Layer:
    """Each form takes a set's index, and returns the layer's output and its residual."""

    def __init__(self, sequences: int) -> None:
        self.batch = Batch([1] * sequences, [CONTEXT] * sequences)
        self.inputs = [gpu.to_paddle(gpu.random(sequences, HIDDEN)) for _ in range(2)]
        self.norm_weights = [gpu.to_paddle(gpu.random(HIDDEN) * 0.1 + 1) for _ in range(2)]
        self.linears = [{name: self.random_linear(*sizes) for name, sizes in LINEARS.items()} for _ in range(SETS)]
        positions = torch.full((sequences,), CONTEXT - 1, device="cuda")
        self.places = self.batch.table, gpu.to_torch(self.batch.options["rope_table"]), positions

    @staticmethod
    def random_linear(n: int, k: int, gain: float) -> list[Any]:
        scale = (torch.rand(n, device="cuda") * 0.5 + 0.75) * gain * k**-0.5
        return [gpu.to_paddle(gpu.random(n, k).to(torch.float8_e4m3fn)), gpu.to_paddle(scale)]

    def ours(self, index: int) -> tuple[Any, Any]:
        def linear(name: str, x8: Any, scale: Any) -> Any:
            weight, weight_scale = self.linears[index][name]
            return ops.fp8_gemm(x8, weight, scale, weight_scale)

        (x, residual), batch = self.inputs, self.batch
        x8, scale, residual = ops.rms_norm_fp8(x, self.norm_weights[0], eps=EPS, residual=residual)
        x = ops.paged_attention(linear("qkv", x8, scale), *batch.inputs[index][1:], *batch.metadata, **batch.options)
        x = linear("out", *ops.quantize_fp8(x))
        x8, scale, residual = ops.rms_norm_fp8(x, self.norm_weights[1], eps=EPS, residual=residual)
        return linear("down", *ops.swiglu_fp8(linear("up", x8, scale))), residual

    def reference(self) -> tuple[Tensor, Tensor]:
        def linear(name: str, x: Tensor) -> Tensor:
            weight, scale = map(gpu.to_torch, self.linears[0][name])
            return x @ weight.float().T * scale

        x, residual, first, second = (gpu.to_torch(t).float() for t in (*self.inputs, *self.norm_weights))
        x, residual = norm(x, residual, first)
        caches = [cache.clone() for cache in self.batch.caches[0]]
        q = rotate_and_append(linear("qkv", x), *caches, *self.places).float().unflatten(1, (KV_HEADS, -1))
        k, v = (self.batch.unpaged(cache, slice(None)).float() for cache in caches)
        weights = (torch.einsum("bhgd,bkhd->bhgk", q, k) * HEAD_DIM**-0.5).softmax(-1)
        x, residual = norm(linear("out", torch.einsum("bhgk,bkhd->bhgd", weights, v).flatten(1)), residual, second)
        return linear("down", swiglu(linear("up", x))), residual

    def torch_stack(self) -> Callable[[int], tuple[Tensor, Tensor]]:
        steps = (norm_and_quantize, rotate_and_append, quantize, swiglu_and_quantize)
        normed, appended, quantized, gated = (torch.compile(step, dynamic=False, fullgraph=True) for step in steps)
        batch = self.batch
        attend = peers.CudnnAttention(1, batch.lengths, batch.table, batch.caches[0][0])
        attended = gpu.random(len(batch.rows), HEADS * HEAD_DIM)
        x, residual, first, second = map(gpu.to_torch, (*self.inputs, *self.norm_weights))
        linears = [{name: list(map(gpu.to_torch, pair)) for name, pair in one.items()} for one in self.linears]

        def call(index: int) -> tuple[Tensor, Tensor]:
            def linear(name: str, x8: Tensor, scale: Tensor) -> Tensor:
                weight, weight_scale = linears[index][name]
                return torch._scaled_mm(x8, weight.T, scale, weight_scale.view(1, -1), out_dtype=torch.bfloat16)

            x8, scale, total = normed(x, residual, first)
            q = appended(linear("qkv", x8, scale), *batch.caches[index], *self.places)
            attend(q, *batch.caches[index], attended)
            x8, scale, total = normed(linear("out", *quantized(attended)), total, second)
            return linear("down", *gated(linear("up", x8, scale))), total

        return call


def measure(sequences: int) -> Times:
    layer = Layer(sequences)
    expected = layer.reference()
    calls = {"ours": layer.ours} | ({"torch_stack": layer.torch_stack()} if wanted("torch_stack") else {})
    for name, call in calls.items():
        for result, reference in zip(call(0), expected, strict=True):
            gpu.check(name, result, reference, ERROR_BOUND)
    size = sum(n * k for n, k, _ in LINEARS.values()) + layer.batch.cache_bytes
    return gpu.time_calls(calls, SETS) | {"read_floor": gpu.read_floor(size)}


def cases() -> Cases:
    for sequences in (1, 16, 64):
        yield f"{sequences}x{CONTEXT}", functools.partial(measure, sequences)
