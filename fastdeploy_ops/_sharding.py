"""The ops on DistTensors."""

from collections.abc import Sequence

from paddle import Tensor

from ._op import Op


def refuse(op: Op, tensors: Sequence[Tensor | None], *attributes: object) -> list[Tensor]:
    raise ValueError(f"{op.name}: DistTensors are not supported")
