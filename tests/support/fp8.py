"""Inputs and float64 references for the FP8 ops."""

import dataclasses

import numpy as np

from .numerics import (
    E4M3,
    about,
    assert_close,
    assert_like,
    assert_rounded,
    assert_same_bits,
    describe,
    noise,
    rms_norm,
    round_to,
    step_size,
    wide,
)

RELATIVE_L2 = 1e-3


@dataclasses.dataclass
class Gemm:
    """One fp8_gemm call.

    A big matrix is a few distinct rows in random order, so the product of those few gives every expected value.
    """

    m: int
    n: int
    k: int
    dtype: str = E4M3
    out_dtype: str = "bfloat16"
    positive: bool = False  # uniform [0, 1) data, which shows a short accumulator; else signed
    single_x_scale: bool = False
    single_weight_scale: bool = False
    has_bias: bool = True
    fast_accum: bool = False

    def __post_init__(self):
        rng = np.random.default_rng([self.m, self.n, self.k])
        self.x, self._x_rows, self._x_order = self._matrix(rng, self.m)
        self.weight, self._weight_rows, self._weight_order = self._matrix(rng, self.n)
        self.x_scale = rng.uniform(0.5, 2, 1 if self.single_x_scale else self.m).astype(np.float32)
        self.weight_scale = (rng.uniform(0.5, 2, 1 if self.single_weight_scale else self.n) / 16).astype(np.float32)
        self.bias = noise(rng, self.n, self.out_dtype, 1 + self.k**0.5 / 16) if self.has_bias else None

    def _matrix(self, rng, rows):
        shape = (min(rows, 67), self.k)
        distinct = (
            round_to(rng.random(shape, np.float32), self.dtype) if self.positive else noise(rng, shape, self.dtype)
        )
        order = rng.permutation(rows) % 67
        return distinct[order], wide(distinct), order

    def tensors(self):
        names = ("x", "weight", "x_scale", "weight_scale", "bias")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def check(self, out, m=None):
        """Holds the result for the first m rows of x to the accuracy guarantee. Of a big one it samples the rows."""
        m = self.m if m is None else m
        sample = np.arange(m)
        if m * self.n > 2**20:
            sample = np.unique([0, *range(0, m, (m * self.n >> 20) * 2 + 1), m - 1])
        products = self._x_rows @ self._weight_rows.T
        scales = wide(np.broadcast_to(self.x_scale, self.m))[sample, None] * wide(self.weight_scale)
        exact = products[self._x_order[sample]][:, self._weight_order] * scales
        typical = np.abs(products).mean() * scales if products.size else 0
        with about(f"{self}, first {m} rows" + (f", one in {sample[1]} checked" if len(sample) < m else "")):
            assert_like(out, (m, self.n), self.out_dtype)
            exact += wide(self.bias) if self.has_bias else 0
            # fast_accum promises no bound. This one only tells a short accumulator from a wrong result.
            assert_gemm_accurate(out[sample], exact, typical, 2e-2 if self.fast_accum else RELATIVE_L2)


def assert_gemm_accurate(out, exact, typical=None, bound=RELATIVE_L2):
    """The relative L2 bound, plus one rounding. A few wrong elements can hide in a norm, so each is looked at too."""
    error = np.abs(wide(out) - exact)
    rounding = step_size(exact, out.dtype) / 2
    typical = np.abs(exact).mean() if typical is None else typical
    size, norm = np.linalg.norm(exact), np.linalg.norm(error)
    wrong = ~(error <= 2 * rounding + 20 * bound * (np.abs(exact) + typical))
    if not wrong.any() and norm <= bound * size + np.linalg.norm(rounding):
        return
    wrong = wrong if wrong.any() else error > rounding + bound * np.abs(exact)
    axes = "row column" if out.ndim == 2 else None
    raise AssertionError(f"relative L2 error {norm / size:.3g} (bound {bound}); {describe(wrong, out, exact, axes)}")


def check_quantized(x8, scale, exact):
    """Each row's scale is absmax / 448, and each value is the e4m3 nearest to exact / scale."""
    assert_like(x8, exact.shape, E4M3, "x8")
    assert_like(scale, exact.shape[:-1], "float32", "scale")
    largest = np.abs(exact).max(axis=-1, initial=0)
    expected = np.where(largest == 0, 1, largest / 448)
    assert_close(scale, expected, 1e-5 * expected, "scale")
    assert_rounded(x8, exact / wide(scale)[..., None], 0.501, "x8")


def check_rms_norm(x8, scale, total, x, weight, residual=None, eps=1e-6):
    expected = x if residual is None else round_to(x.astype(np.float32) + residual.astype(np.float32), x.dtype)
    assert_same_bits(total, expected, "x + residual")
    check_quantized(x8, scale, rms_norm(expected, weight, eps))


def swiglu(x):
    gate, up = np.split(wide(x), 2, axis=-1)
    return gate * np.exp(-np.logaddexp(0, -gate)) * up
