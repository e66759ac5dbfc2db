"""fp8_gemm with per-row scales and a bias, against cuBLASLt on the same job and with one scale and no bias."""

import functools
from collections.abc import Iterable

import fastdeploy_ops as ops

import torch

from . import Cases, Times, gpu

TOKENS = (1, 32, 64, 128, 256, 512, 1024, 2048)
WEIGHTS = [(2048, 2048), (2048, 5504), (6144, 2048), (4096, 4096), (4096, 12800), (6144, 4096), (5120, 5120)]
WEIGHTS += [(5120, 13824), (15360, 5120)]
GROUPS = {"M up to 128": r"^(1|32|64|128)x"}
ERROR_BOUND = 5e-3  # one rounding to bfloat16 is 1.7e-3, and a peer may make two


def measure(m: int, n: int, k: int) -> Times:
    sets = gpu.input_sets((m + n) * k)
    xs, weights = ([gpu.to_paddle(t) for t in gpu.random(sets, rows, k).to(torch.float8_e4m3fn)] for rows in (m, n))
    x_scale, weight_scale = (torch.rand(rows, device="cuda") * 0.1 + 0.1 for rows in (m, n))
    bias, one = gpu.random(n), torch.ones((), device="cuda")
    our_x_scale, our_weight_scale, our_bias = map(gpu.to_paddle, (x_scale, weight_scale, bias))
    operands = [(gpu.to_torch(x), gpu.to_torch(weight).T) for x, weight in zip(xs, weights, strict=True)]
    matmul = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=False)
    calls = {
        "ours": lambda i: ops.fp8_gemm(xs[i], weights[i], our_x_scale, our_weight_scale, bias=our_bias),
        "cublaslt_rowwise": lambda i: matmul(*operands[i], x_scale.view(m, 1), weight_scale.view(1, n), bias=bias),
        "cublaslt_tensor": lambda i: matmul(*operands[i], one, one),
    }

    product = operands[0][0].float() @ operands[0][1].float()
    scaled = product * x_scale[:, None] * weight_scale + bias
    for name, call in calls.items():
        gpu.check(name, call(0), product if name == "cublaslt_tensor" else scaled, ERROR_BOUND)
    return gpu.time_calls(calls, sets)


def cases(tokens: Iterable[int] = TOKENS, weights: Iterable[tuple[int, int]] = WEIGHTS) -> Cases:
    for n, k in weights:
        for m in tokens:
            yield f"{m}x{n}x{k}", functools.partial(measure, m, n, k)
