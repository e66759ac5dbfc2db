"""Calling a registered op. Python checks only what C++ cannot see: Python types, strides and placements."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

run_custom_op = paddle._C_ops._run_custom_op
TENSOR_TYPES = (Tensor, paddle.pir.Value)
DTYPE_NAMES = {paddle.bfloat16: "bfloat16", paddle.float16: "float16", paddle.float32: "float32"}


class Op:
    """A registered op, with its inputs under the names that callers know them by. A final ? marks an optional one."""

    def __init__(
        self, name: str, inputs: str, sharded: Callable[..., list[Tensor]], registered_as: str | None = None
    ) -> None:
        self.name = name
        self.registered_as = f"fdops_{registered_as or name}"
        self.inputs = [word.rstrip("?") for word in inputs.split()]
        self.required = [not word.endswith("?") for word in inputs.split()]
        self.sharded = sharded

    def __call__(self, tensors: Sequence[Tensor | None], *attributes: object) -> list[Tensor]:
        if self.is_distributed(tensors):
            return self.sharded(self, tensors, *attributes)
        return run_custom_op(self.registered_as, *tensors, *attributes)

    def is_distributed(self, tensors: Sequence[Tensor | None]) -> bool:
        """Also refuses what is not a tensor, which Paddle may answer with a segmentation fault."""
        distributed = False
        for index, tensor in enumerate(tensors):
            if tensor is not None and isinstance(tensor, TENSOR_TYPES):
                distributed |= tensor.is_dist()
            elif tensor is not None or self.required[index]:
                raise wrong_type(self.name, self.inputs[index], "a paddle.Tensor", tensor)
        return distributed


def wrong_type(op: str, argument: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{op}: {argument} must be {expected}; got {'None' if value is None else type(value).__name__}")


def flag(op: str, argument: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, numbers.Integral | np.bool_) and value in (0, 1):
        return bool(value)
    raise wrong_type(op, argument, "True or False", value)


def number(op: str, argument: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(op, argument, "a number", value)
    return float(value)


def positive_number(op: str, argument: str, value: object) -> float:
    result = number(op, argument, value)
    if not 1e-37 < result < 1e38:  # beyond these, float32 has only zero and infinity
        raise ValueError(f"{op}: {argument} must be positive and finite; got {value}")
    return result


def positive_integer(op: str, argument: str, value: Any) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise wrong_type(op, argument, "an integer", value)
        value = int(value)
    if not 0 < value < 2**63:
        raise ValueError(f"{op}: {argument} must be a positive 64-bit integer; got {value}")
    return value


def dtype_name(op: str, argument: str, value: object) -> str:
    for dtype, name in DTYPE_NAMES.items():
        if value == (name if isinstance(value, str) else dtype):
            return name
    raise ValueError(f'{op}: {argument} must be "bfloat16", "float16" or "float32"; got {value!r}')


def refuse_strided_cache(op: str, argument: str, cache: Tensor) -> None:
    if isinstance(cache, Tensor) and not cache.is_contiguous():
        raise ValueError(
            f"{op}: {argument} must be contiguous, because Paddle would write to a copy of a strided view; "
            f"got shape {list(cache.shape)} with strides {cache.strides}"
        )
