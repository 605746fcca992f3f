"""One function offered three ways, each as cheap as its caller allows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tunekit.compat.torch import under_mode


class Op:
    """Calls `run` directly, through autograd if a gradient is needed, or as a registered op.

    A registered op costs about 20 us a call, so it is kept for torch.compile and other tracers.
    `fake` gives the outputs' shapes; `save` and `backward` are as in `register_autograd`.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        definition = torch.library.custom_op(f"tunekit::{name}", run, mutates_args=())
        definition.register_fake(fake)
        self._registered = getattr(torch.ops.tunekit, name).default
        self._run = self._tracked = run
        if save and backward:
            definition.register_autograd(backward, setup_context=save)

            def forward(ctx: Any, *inputs: Any) -> Any:
                output = run(*inputs)
                save(ctx, inputs, output)
                return output

            methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
            title = f"Tunekit{name.title().replace('_', '')}"
            function: Any = type(title, (torch.autograd.Function,), methods)
            self._tracked = function.apply

    def __call__(self, *inputs: Any) -> Any:
        if is_compiling() or under_mode():
            return self._registered(*inputs)
        if torch.is_grad_enabled():
            for each in inputs:
                if isinstance(each, Tensor) and each.requires_grad:
                    return self._tracked(*inputs)
        return self._run(*inputs)
