"""What paged_attention must give, in float64, and the accuracy that it promises."""

import numpy as np

from .numerics import (
    about,
    assert_close,
    assert_like,
    assert_rounded,
    assert_same_bits,
    describe,
    ranges,
    rms_norm,
    rotate,
    wide,
)

ALLOWANCE = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 1e-5}

# A long sequence has small outputs, which the bound of a whole batch would let pass whatever they were. So a sequence
# is also held to a bound of its own, once it has enough softmaxes. That one has twice the allowance: among thousands of
# small samples, the plain implementation is bound to be lucky in a few.
SOFTMAXES_TO_STAND_ALONE = 16


def check(step, result, ignore=()):
    """Holds a result to every guarantee, but for the rows and new slots of the sequences to `ignore`."""
    case = step.case
    sequences = [b for b in step.busy if b not in ignore]
    with about(case):
        assert_like(result.out, (step.tokens, case.heads * case.head_dim), case.dtype, "out")
        check_caches(step, result, ignore)
        assert_close(result.out[step.live_rows :], 0, what="padding rows of out")
        _check_outputs(step, result, sequences)
        if case.return_lse:
            assert_like(result.lse, (step.tokens, case.heads), "float32", "lse")
            assert_close(result.lse[step.live_rows :], -np.inf, what="padding rows of lse")


def check_caches(step, result, ignore=()):
    """The new slots hold the new K and V, and no other bit of either cache has changed."""
    for name, scale in (("key_cache", "k_scale"), ("value_cache", "v_scale")):
        got, untouched = getattr(result, name), getattr(step, name).copy()
        for b in step.busy:
            slots = step.slots(b, step.new_positions(b))
            untouched[slots] = got[slots]
            if b in ignore:
                continue
            exact = _prepared(step, b, "k") if name == "key_cache" else wide(step.v[step.rows(b)])
            computed = name == "key_cache" and ("rope_table" in step.optional or "k_norm" in step.optional)
            what = f"new slots of {name}, {_label(step, b)}"
            if computed or scale in step.optional:
                assert_rounded(got[slots], exact / _scale(step, scale), 1 if computed else 0.5, what, "row kv_head dim")
            else:
                assert_close(got[slots], exact, 0, what, "row kv_head dim")
        assert_same_bits(got, untouched, f"other slots of {name}", "block kv_head slot dim")


def accuracy_fault(got, exact, plain, allowances=1):
    """How `got` breaks the accuracy guarantee, or None."""
    error, plain_error = np.abs(wide(got) - exact), np.abs(plain - exact)
    allowance = allowances * np.abs(exact).max() * ALLOWANCE[got.dtype.name]
    max_bound, mean_bound = 2 * plain_error.max() + allowance, 1.5 * plain_error.mean() + allowance / 4
    if error.max() <= max_bound and error.mean() <= mean_bound:
        return None
    wrong = ~(error <= (mean_bound if error.max() <= max_bound else max_bound))
    return (
        f"max error {error.max():.3g} (bound {max_bound:.3g}), mean {error.mean():.3g} (bound {mean_bound:.3g}); "
        + describe(wrong, got, exact, "row head dim")
    )


def attend(step, result, b):
    """One sequence's exact output and lse, the plain implementation's output, and the largest possible score."""
    case = step.case
    visible, rows = step.visible_positions(b), case.sequences[b][0]
    slots = step.slots(b, visible)
    k = (wide(result.key_cache[slots]) * _scale(step, "k_scale")).transpose(1, 0, 2)
    v = (wide(result.value_cache[slots]) * _scale(step, "v_scale")).transpose(1, 0, 2)
    q = _prepared(step, b, "q") * (case.head_dim**-0.5 if case.scale is None else case.scale)

    # Scores are [heads, rows, keys]. The heads of a group go through one matmul.
    scores = q.transpose(1, 0, 2).reshape(case.kv_heads, -1, case.head_dim) @ k.transpose(0, 2, 1)
    scores = scores.reshape(case.heads, rows, -1)
    if case.softcap:
        scores = case.softcap * np.tanh(scores / case.softcap)
    if case.causal:
        behind = step.new_positions(b)[:, None] - visible
        np.copyto(scores, -np.inf, where=(behind < 0) | (behind >= (case.window or np.inf)))
    sinks = wide(step.optional["sinks"])[:, None, None] if case.sinks else -np.inf

    def softmax_times_v(rounded):
        weights = rounded(scores)
        top = np.maximum(weights.max(axis=-1, keepdims=True), sinks)
        weights = np.exp(weights - top)
        total = weights.sum(axis=-1, keepdims=True) + np.exp(sinks - top)
        weights /= total
        out = rounded(rounded(weights).reshape(case.kv_heads, -1, len(visible)) @ v)
        return out.reshape(case.heads, rows, -1).transpose(1, 0, 2), (top + np.log(total))[..., 0].T

    exact, lse = softmax_times_v(lambda x: x)
    plain, _ = softmax_times_v(lambda x: wide(x.astype(case.dtype)))
    return exact, lse, plain, np.sqrt(np.einsum("...d,...d", q, q).max() * np.einsum("...d,...d", k, k).max())


def _check_outputs(step, result, sequences):
    case = step.case
    out = result.out.reshape(step.tokens, case.heads, case.head_dim)
    triples, faults, lse_faults = [], {}, {}
    for b in sequences:
        exact, lse, plain, largest_score = attend(step, result, b)
        triples.append((out[step.rows(b)], exact, plain))
        if fault := accuracy_fault(*triples[-1], allowances=2):
            faults[b] = fault
        if case.return_lse:
            # Rounding Q moves a score by this much at most. With Q = 0 that leaves an exact count of the keys.
            tolerance = largest_score * ALLOWANCE[case.dtype] + 2e-6 * np.maximum(np.abs(lse), 5)
            if (wrong := ~(np.abs(result.lse[step.rows(b)] - lse) <= tolerance)).any():
                lse_faults[b] = describe(wrong, result.lse[step.rows(b)], lse, "row head")

    overall = triples and accuracy_fault(*map(np.concatenate, zip(*triples, strict=True)))
    if overall or any(case.sequences[b][0] * case.heads >= SOFTMAXES_TO_STAND_ALONE for b in faults):
        raise AssertionError(f"out: {overall or 'within the bound of the whole batch'}\n{_report(step, faults)}")
    assert not lse_faults, f"out is right but lse is not\n{_report(step, lse_faults)}"


def _report(step, faults):
    if not faults:
        return "no sequence breaks its own bound"
    lines = [f"wrong sequences: {ranges(np.array(list(faults)))} of {len(step.case.sequences)}"]
    return "\n".join(lines + [f"  {_label(step, b)}: {fault}" for b, fault in list(faults.items())[:4]])


def _label(step, b):
    return "sequence {} ({} rows, length {})".format(b, *step.case.sequences[b])


def _scale(step, name):
    return wide(step.optional.get(name, [1]))[:, None]


def _prepared(step, b, name):
    """A sequence's new Q or K, normalised and rotated."""
    x = wide(getattr(step, name)[step.rows(b)])
    if f"{name}_norm" in step.optional:
        x = rms_norm(x, step.optional[f"{name}_norm"], step.case.norm_eps)
    if (table := step.optional.get("rope_table")) is not None:
        positions = step.optional["positions"][step.rows(b)] if step.case.positions else step.new_positions(b)
        x = rotate(x, positions, table[b] if table.ndim == 4 else table, step.case.interleaved)
    return x
