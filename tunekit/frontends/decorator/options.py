"""What the decorator was told, and the call that it is asked to serve."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tunekit.compat.jit import Stack
from tunekit.compat.tracers import lacks_data
from tunekit.core.tolerance import Tolerance
from tunekit.measure import context as contexts
from tunekit.measure.inputs import map_leaves

Hook = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class AutotuneOptions:
    buckets: Mapping[str, Callable[[Any], Any]]
    trials: int | None
    timeout_s: float | None
    reference: Hook | None
    # True for whatever the kernel writes.
    check: bool | tuple[str, ...]
    tolerance: Tolerance
    isolate: bool | None
    # Whether it is a library's kernel, under `install`.
    installed: bool = False
    # The rest are Triton's.
    early_config_prune: Hook | None = None
    perf_model: Hook | None = None
    top_k: float = 1.0
    reset_to_zero: Sequence[str] = ()
    restore_value: tuple[str, ...] = ()
    pre_hook: Hook | None = None
    post_hook: Hook | None = None
    do_bench: Hook | None = None


@dataclass(frozen=True)
class Invocation:
    """A call of the kernel, before any config is added to it."""

    stack: Stack
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    grid: Any

    @property
    def positional(self) -> dict[str, Any]:
        return dict(zip(self.stack.top.arg_names, self.args, strict=False))

    @property
    def named(self) -> dict[str, Any]:
        return {**self.positional, **self.kwargs}

    @property
    def launching(self) -> dict[str, Any]:
        """What Triton adds to the keywords that it gives to the user's functions."""
        return {"grid": self.grid, "warmup": False}

    @property
    def readable(self) -> bool:
        """Whether its tensors' values can be looked at now."""
        capturing = contexts.current(self.stack.interpreted).capturing()
        return not capturing and not lacks_data(self.args, self.kwargs)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Invocation":
        """The same call on other tensors. Its descriptors are copies."""
        kwargs = {name: map_leaves(value, Tensor, function) for name, value in self.kwargs.items()}
        return replace(self, args=map_leaves(list(self.args), Tensor, function), kwargs=kwargs)

    @property
    def defaults(self) -> dict[str, Any]:
        function = self.stack.bottom.fn
        parameters = inspect.signature(function).parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty}

    def bound(self, config: Any) -> dict[str, Any]:
        """Every argument by name, as the grid's function is given them."""
        keywords = self.keywords(config)
        self.stack.derive(self.args, keywords)
        return self.defaults | self.positional | keywords

    def keywords(self, config: Any) -> dict[str, Any]:
        """The call's keywords and a `triton.Config`'s."""
        if both := sorted(self.kwargs.keys() & config.kwargs.keys()):
            raise ValueError(f"{', '.join(both)}: given in the call, and set by the configs too")
        return {**self.kwargs, **config.all_kwargs()}

    def hooked(self, config: Any) -> dict[str, Any]:
        """As `keywords`, once the config's own hook has run."""
        keywords = self.keywords(config)
        if config.pre_hook:
            config.pre_hook({**self.positional, **keywords, **self.launching})
        return keywords

    def run(self, keywords: Mapping[str, Any], warmup: bool = False) -> Any:
        return self.stack.top.run(*self.args, grid=self.grid, warmup=warmup, **keywords)
