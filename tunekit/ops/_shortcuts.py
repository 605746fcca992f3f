"""A product that repeats an earlier one skips the checks and views that the first went through."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from tunekit.compat.torch import any_autocast, intercepted
from tunekit.ops._coverage import PLAIN_OR_NONE, autocast_dtype, needs_grad
from tunekit.ops._gemm import allows_tf32
from tunekit.runtime import dispatch
from tunekit.runtime.switches import strict

Key = tuple[Any, ...]
# A function of the call's tensors, or False for a call that is known to have no shortcut.
known = dispatch.Routes()


def key(name: str, *tensors: Any) -> Key | None:
    """All that decides a call's way; None if it must take the long one."""
    if is_compiling() or intercepted() or tensors[0] is None:
        return None
    for tensor in tensors:
        if type(tensor) not in PLAIN_OR_NONE:
            return None
    cast = (
        any_autocast() and (tensors[0].is_cuda or tensors[0].is_cpu) and autocast_dtype(tensors[0])
    )
    mode = name, needs_grad(*tensors), cast, allows_tf32(tensors[0].dtype), strict()
    try:
        return mode, *map(dispatch.signature, tensors)
    except RuntimeError:
        return None


def to_torch(key: Key | None, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Send such calls to torch from now on, forward and backward, with none of our overhead."""
    if key:
        known.add(key, function)
    return function
