"""torch's private names. Tested on torch 2.11 and 2.13."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from math import gcd
from typing import Any

import torch
from torch import Tensor, overrides
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

_C: Any = torch._C
_modes: Callable[[], int] = _C._len_torch_dispatch_stack
_transforms: Callable[[], bool] = _C._are_functorch_transforms_active
_tracing: Callable[[], bool] = _C._is_tracing

any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
# A CPU build of torch has neither.
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", int)
current_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", int)
# Whether CUDA's autocast runs rms_norm in fp32, which depends on the release.
AUTOCASTS_RMS_NORM: bool = _C._dispatch_has_kernel_for_dispatch_key(
    "aten::rms_norm", "AutocastCUDA"
)


def when_cuda_starts(action: Callable[[], object]) -> None:
    """Run it at once if this process uses a GPU already, and otherwise when it first does.

    It runs under a lock of torch's, so it must not use CUDA or import anything that does.
    """
    torch.cuda._lazy_call(action)  # type: ignore[no-untyped-call]


def intercepted() -> bool:
    """Whether a dispatch mode, a function transform, forward AD or jit.trace is active."""
    return _modes() > 0 or _transforms() or forward_ad._current_level >= 0 or _tracing()


def transformed() -> bool:
    """The part of `intercepted` that can hold under torch.compile, which can trace this."""
    return bool(torch._C._are_functorch_transforms_active()) or forward_ad._current_level >= 0


def under_mode() -> bool:
    return bool(_modes())


def without_modes() -> AbstractContextManager[Any]:
    """What runs inside is hidden from dispatch modes, such as a flop counter or a checkpoint's."""
    return _disable_current_modes()


def without_function_modes() -> AbstractContextManager[Any]:
    """What runs inside is hidden from function modes, such as a recording's."""
    return _C.DisableTorchFunction()  # type: ignore[no-any-return]


def innermost_function_mode() -> object:
    return overrides._get_current_function_mode()  # type: ignore[no-untyped-call]


def autograd_function(name: str, forward: Any, backward: Any) -> Any:
    """The `apply` of a new Function, less the Python wrapper that only function transforms need."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    # The engine calls this method, which would only look `backward` up again.
    function._backward_cls.apply = backward
    return super(torch.autograd.Function, function).apply


def tensor_guard(tensors: Sequence[Tensor | None]) -> Callable[[Sequence[Any]], bool]:
    """A test that tensors are like these in all but their values, and both are 16-byte aligned.

    It uses torch.compile's check of types, dispatch keys, dtypes, devices, sizes, strides and
    `requires_grad`, which is several times as fast as reading those in Python.
    """
    examples, address = [tensor for tensor in tensors if tensor is not None], Tensor.data_ptr
    if gcd(16, *map(address, examples)) < 16:
        return lambda given: False
    guards = _C._dynamo.guards.TensorGuards
    check = guards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    types, present = tuple(map(type, tensors)), [tensor is not None for tensor in tensors]

    def matches(given: Sequence[Any]) -> bool:
        return check(*given) and gcd(16, *map(address, given)) == 16

    def matches_with_nones(given: Sequence[Any]) -> bool:
        return tuple(map(type, given)) == types and matches(tuple(compress(given, present)))

    return matches if all(present) else matches_with_nones


def ends_recomputation(error: Exception) -> bool:
    """Whether this is how a checkpoint stops, inside the last call that it needs to repeat."""
    from torch.utils.checkpoint import _StopRecomputationError

    return isinstance(error, _StopRecomputationError)


def without_base(result: Tensor) -> Tensor:
    """A fresh result as no view, since changing a view in place drops its node from the graph."""
    if result._base is None:
        return result
    return torch.ops.aten._unsafe_view.default(result, result.shape)  # type: ignore[no-any-return]


def has_memory(tensor: Tensor) -> bool:
    """False for the wrappers and zero tensors that autograd passes off as plain tensors."""
    wrapped = _C._functorch.is_legacy_batchedtensor(tensor) or torch._is_functional_tensor(tensor)
    wrapped = wrapped or _C._functorch.is_functorch_wrapped_tensor(tensor)
    return not (wrapped or tensor.is_neg() or tensor._is_zerotensor())


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """`empty_strided` on the current device, without the dispatcher's microsecond or two."""
    guards = _C._dynamo.guards
    return guards._empty_strided_cuda if device.type == "cuda" else guards._empty_strided_cpu  # type: ignore[no-any-return]


def static_or(size: int, typical: int) -> int:
    """Under torch.compile: a size that the graph is specialized on, or else `typical`."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    return int(guard_scalar(size)) if has_static_value(size) else typical


def reshaped(result: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A fresh result in another shape. Unlike a view, it may then be changed in place at will."""
    return result if result.shape == shape else torch.ops.aten._unsafe_view.default(result, shape)


def softmax_backward(grad: Tensor, output: Tensor, dtype: torch.dtype) -> Tensor:
    """torch's own, over the last axis. It can be differentiated."""
    return torch._softmax_backward_data(grad, output, -1, output.dtype).to(dtype)


def addmm_activation(bias: Tensor, a: Tensor, b: Tensor, gelu: bool) -> Tensor:
    """cuBLASLt's fused product, bias and relu, or gelu in its tanh form."""
    return torch._addmm_activation(bias, a, b, use_gelu=gelu)
