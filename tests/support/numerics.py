"""Number formats in NumPy, and comparisons whose failures say where and by how much."""

import contextlib

import ml_dtypes
import numpy as np

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
LARGEST = {E4M3: 448, E5M2: 57344, "int8": 127}

# Allowance for float32 arithmetic, relative to the size of the operands.
FLOAT32_SLACK = 2.0**-20


def round_to(x, dtype):
    """Rounds to nearest even. The 8-bit formats saturate."""
    dtype = np.dtype(dtype)
    if dtype.name in LARGEST:
        x = np.clip(x, -LARGEST[dtype.name], LARGEST[dtype.name])
    return (np.rint(x) if dtype == np.int8 else np.asarray(x)).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def bits(x):
    return x.view(f"u{x.itemsize}")


def noise(rng, shape, dtype="float32", gain=1.0):
    return round_to(rng.standard_normal(shape, dtype=np.float32) * np.float32(gain), dtype)


def step_size(x, dtype):
    """The distance between the neighbours of x in dtype."""
    if np.dtype(dtype) == np.int8:
        return np.ones_like(x)
    info = ml_dtypes.finfo(dtype)
    exponent = np.frexp(np.maximum(np.abs(x), float(info.smallest_normal)))[1]
    return np.ldexp(1.0, exponent - 1 - info.nmant)


def make_rope_table(positions, rotary_dim):
    """A table for tests that take its entries as given, so float32 angles will do."""
    frequencies = (10000.0 ** (-np.arange(0, rotary_dim, 2) / rotary_dim)).astype(np.float32)
    angles = np.arange(positions, dtype=np.float32)[:, None] * frequencies
    return np.stack([np.cos(angles), np.sin(angles)])


def rotate(x, positions, table, interleaved):
    """RoPE in float64, on [tokens, heads, head_dim]."""
    x = wide(x)
    cos, sin = wide(table[:, positions, None, :])
    half = table.shape[-1]
    first, second = (np.s_[0 : 2 * half : 2], np.s_[1 : 2 * half : 2]) if interleaved else np.s_[:half, half : 2 * half]
    a, b = x[..., first], x[..., second]
    x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    return x


def rms_norm(x, weight, eps):
    x = wide(x)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * wide(weight)


def ranges(indices, limit=12):
    """Sorted integers in short: "0-3,7"."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:limit])
    return text + (f",...,{indices[-1]}" if len(runs) > limit else "")


def describe(wrong, got, expected, axes=None):
    """Which indices of each axis hold the wrong elements, what kind they are, and the worst of them."""
    where = np.nonzero(np.atleast_1d(wrong))
    got, expected = (wide(np.atleast_1d(np.broadcast_to(x, wrong.shape))[where]) for x in (got, expected))
    names = axes.split() if axes else [f"axis{i}" for i in range(len(where))]
    places = "; ".join(f"{name} {ranges(np.unique(indices))}" for name, indices in zip(names, where, strict=True))
    kinds = f"{np.isnan(got).sum()} NaN, {np.isinf(got).sum()} Inf, {(got == 0).sum()} zero"
    with np.errstate(invalid="ignore"):
        worst = np.nan_to_num(np.abs(got - expected), nan=-1).argmax()
    samples = ", ".join(
        f"{label} at {[int(indices[i]) for indices in where]} is {got[i]:.7g}, not {expected[i]:.7g}"
        for label, i in (("first", 0), ("worst", worst))
    )
    return f"{len(got)} wrong in shape {list(wrong.shape)} ({kinds}) at {places}; {samples}"


def assert_close(got, expected, tolerance=0.0, what="result", axes=None):
    """Each element within its absolute tolerance. NaN and Inf must match. `expected` is broadcast."""
    got, expected = wide(got), wide(expected)
    assert np.broadcast_shapes(got.shape, expected.shape) == got.shape, f"{what}: {got.shape}, not {expected.shape}"
    with np.errstate(invalid="ignore"):
        wrong = ~(np.abs(got - expected) <= tolerance)
    if wrong.any():
        wrong &= ~((got == expected) | (np.isnan(got) & np.isnan(expected)))
    assert not wrong.any(), f"{what}: {describe(wrong, got, expected, axes)}"


def assert_same_bits(got, expected, what="result", axes=None):
    assert_like(got, expected.shape, expected.dtype, what)
    wrong = bits(got) != bits(expected)
    assert not wrong.any(), f"{what}: {describe(wrong, got, expected, axes)}"


def assert_like(got, shape, dtype, what="result"):
    expected = (tuple(shape), np.dtype(dtype))
    assert (got.shape, got.dtype) == expected, f"{what}: {(got.shape, got.dtype)}, not {expected}"


def assert_rounded(got, exact, steps, what="result", axes=None):
    """`got` is `exact` to within so many steps of its dtype, after float32 arithmetic on the last axis."""
    slack = FLOAT32_SLACK * np.abs(exact).max(axis=-1, keepdims=True, initial=0, where=np.isfinite(exact))
    if got.dtype.name in LARGEST:
        exact = np.clip(exact, -LARGEST[got.dtype.name], LARGEST[got.dtype.name])
    assert_like(got, exact.shape, got.dtype, what)
    assert_close(got, exact, steps * step_size(exact, got.dtype) + slack, what, axes)


@contextlib.contextmanager
def about(subject):
    """Puts the subject at the head of whatever goes wrong inside."""
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{subject}\n{error}") from None
    except Exception as error:
        raise AssertionError(f"{subject}\n{type(error).__name__}: {error}") from error
