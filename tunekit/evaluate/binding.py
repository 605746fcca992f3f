"""Putting real tensors in the place of a launch's operands."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tunekit.core.launch import Descriptor, Operand, Varying


def bind(arguments: Iterable[Any], tensors: Mapping[str, Tensor]) -> list[Any]:
    def value(argument: Any) -> Any:
        if isinstance(argument, Operand):
            return tensors[argument.name]
        if isinstance(argument, Descriptor):
            operand = argument.operand
            geometry = map(list, (operand.shape, operand.strides, argument.block))
            return TensorDescriptor(tensors[operand.name], *geometry)
        return int(argument) if isinstance(argument, Varying) else argument

    return [value(argument) for argument in arguments]
