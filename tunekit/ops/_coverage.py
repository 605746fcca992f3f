"""Which calls the kernels cover, and what becomes of the rest. torch.compile traces all of it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tunekit.compat import torch as internals
from tunekit.compat.triton import interpreting
from tunekit.core.errors import UnsupportedError
from tunekit.core.problem import MAX_EXTENT
from tunekit.runtime import dispatch, switches

T = TypeVar("T")

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
PLAIN = (Tensor, torch.nn.Parameter)
PLAIN_OR_NONE = (*PLAIN, type(None))
INTERPRETED = interpreting()


def undisturbed() -> bool:
    """Whether a call may skip torch's machinery altogether, given plain tensors and no gradient."""
    return not (is_compiling() or internals.intercepted() or internals.any_autocast())


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def obstacle(first: Any, *others: Any, anywhere: bool = False) -> str | None:
    """Why the kernels cannot take these tensors, of which the others may be None.

    `anywhere` asks the same of tensors like them on a GPU.
    """
    compiling = is_compiling()
    if internals.transformed() if compiling else internals.intercepted():
        return "it runs under a dispatch mode, a function transform, forward-mode AD or jit.trace"
    for tensor in (first, *[other for other in others if other is not None]):
        if type(tensor) not in PLAIN:
            return f"an argument is a {type(tensor).__name__}, not a plain tensor"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "a tensor is sparse or nested"
        if tensor.dtype not in DTYPES:
            return f"a tensor is {tensor.dtype}, and the kernels take bf16, fp16 and fp32"
        if not (tensor.is_cuda or (INTERPRETED and tensor.is_cpu) or anywhere):
            return f"a tensor is on {tensor.device}, not on a GPU"
        if not compiling and not internals.has_memory(tensor):
            return "a tensor has no memory of its own"
        if not compiling and tensor.numel() > MAX_EXTENT and _too_long(tensor):
            return f"a tensor has more than {MAX_EXTENT} rows or columns"
    reason: str | None = None if anywhere else _device_obstacle(first.device, first.dtype)
    return reason


def _too_long(tensor: Tensor) -> bool:
    return max(tensor.shape[-1], tensor.numel() // tensor.shape[-1]) > MAX_EXTENT


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _device_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        bf16 = dispatch.describe_device(device).arch.bf16
    except UnsupportedError as error:
        return str(error)
    return "this GPU has no bf16" if dtype == torch.bfloat16 and not bf16 else None


def hand_over(name: str, reason: str, in_torch: Callable[[], T]) -> T:
    """Let torch make a call that the kernels do not cover, unless TUNEKIT_STRICT forbids it."""
    if switches.strict():
        raise UnsupportedError(f"TUNEKIT_STRICT is set, and {name} cannot run its kernel: {reason}")
    return in_torch()


def decline(name: str, reason: str, in_torch: Callable[[], T], *arguments: object) -> T:
    """As `hand_over`, but what is no tensor at all is a mistake, and gets torch's error."""
    tensors = all(each is None or isinstance(each, Tensor) for each in arguments)
    return (hand_over if tensors and arguments[0] is not None else refuse)(name, reason, in_torch)


def refuse(name: str, reason: str, in_torch: Callable[[], T]) -> T:
    """For arguments that look invalid: torch goes first, so that the error is its own."""
    result = in_torch()
    return hand_over(name, reason, lambda: result)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def backward_obstacle(grad: Tensor) -> str | None:
    """Why a backward kernel cannot take this gradient. A mode gets the registered op."""
    if torch.is_grad_enabled():
        return "a second derivative is asked for"
    return None if internals.under_mode() else obstacle(grad)
