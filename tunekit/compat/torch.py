"""torch's private names. Tested on torch 2.11 and 2.13."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, overrides
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

_C: Any = torch._C
_modes = _C._len_torch_dispatch_stack
_transforms = _C._are_functorch_transforms_active
_tracing = _C._get_tracing_state

any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
# A CPU build of torch has neither.
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", int)
current_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", int)
# The mode that is `watching`, if any. A list, so that a warm call's test of it is no call itself.
watchers: list[overrides.TorchFunctionMode] = []


def intercepted() -> bool:
    """Whether a dispatch mode, a function transform, forward AD or jit.trace is watching."""
    return bool(_modes() or _transforms() or forward_ad._current_level >= 0 or _tracing())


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


def watched() -> bool:
    """Whether a torch function that was called here would go to the watching mode."""
    stack = overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return _C._is_torch_function_mode_enabled() and any(mode in watchers for mode in stack)


@contextmanager
def watching(mode: overrides.TorchFunctionMode) -> Iterator[None]:
    """Enter a function mode that also sees backward passes, and that changes no module's path."""
    autograd: Any = torch.autograd
    functions: Any = overrides
    run_backward, overridden = autograd._engine_run_backward, functions.has_torch_function

    def run_backward_watched(*arguments: Any, **keywords: Any) -> Any:
        # A mode is left while it handles `backward`, and would miss what checkpoints recompute.
        with nullcontext() if watched() else mode:
            return run_backward(*arguments, **keywords)

    def overridden_by_others(arguments: Any) -> Any:
        # Transformer modules ask this, and leave their fused path under any mode. Other callers,
        # such as flex attention, must hear of the mode, or it would see what they are made of.
        module = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.nn.modules.")
        ours = module and functions._get_current_function_mode() is mode
        with functions._pop_mode_temporarily() if ours else nullcontext():
            return overridden(arguments)

    watchers.append(mode)
    autograd._engine_run_backward = run_backward_watched
    functions.has_torch_function = overridden_by_others
    try:
        with mode:
            yield
    finally:
        autograd._engine_run_backward, functions.has_torch_function = run_backward, overridden
        watchers.remove(mode)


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
    return not (wrapped or tensor.is_neg() or tensor._is_zerotensor())


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """`empty_strided` on the current device, without the dispatcher's microsecond or two."""
    guards = _C._dynamo.guards
    return guards._empty_strided_cuda if device.type == "cuda" else guards._empty_strided_cpu  # type: ignore[no-any-return]


def static_or(size: int, typical: int) -> int:
    """Under torch.compile: a size that the graph is specialized on, or else `typical`."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return int(size) if has_static_value(size) else typical


def reshaped(result: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A fresh result in another shape. Unlike a view, it may then be changed in place at will."""
    return result if result.shape == shape else torch.ops.aten._unsafe_view.default(result, shape)


def softmax_backward(grad: Tensor, output: Tensor, dtype: torch.dtype) -> Tensor:
    """torch's own, over the last axis. It can be differentiated."""
    return torch._softmax_backward_data(grad, output, -1, output.dtype).to(dtype)


def addmm_activation(bias: Tensor, a: Tensor, b: Tensor, gelu: bool) -> Tensor:
    """cuBLASLt's fused product, bias and relu, or gelu in its tanh form."""
    return torch._addmm_activation(bias, a, b, use_gelu=gelu)
