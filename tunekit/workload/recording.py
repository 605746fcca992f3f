"""`tunekit.record`: noting the problems that a model runs, as the ops would look them up.

It watches torch's public functions, not the aten ops below them. So it sees the calls that the
ops would get, whatever torch makes of them on this device, and nothing inside fused attention.
"""

import contextlib
import math
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tunekit.compat import torch as internals
from tunekit.core.errors import InputError, quote
from tunekit.ops._problems import Lookup, Lookups
from tunekit.store import files
from tunekit.workload import file
from tunekit.workload.calls import LOOKUPS
from tunekit.workload.file import Entry


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write the softmax, layernorm and GEMM problems that the block runs to a workload file.

    The model may be patched or not, and on a GPU, the CPU or the meta device. Compiled code runs
    eagerly inside the block. If the block raises, nothing is written.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"record takes the path of the file to write, not {quote(path)}")
    if internals.watchers:
        raise InputError("another recording is under way, and only one can be at a time")
    # The block may change the current folder.
    target = Path(path).absolute()
    files.prepare(target)
    recorder = _Recorder()
    with torch.compiler.set_stance("force_eager"), internals.watching(recorder):
        yield
    file.write(target, _checked(recorder.entries()))


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self._calls: Counter[Lookup] = Counter()
        # Autograd has a thread for each GPU.
        self._lock = threading.Lock()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in LOOKUPS:
            return func(*args, **kwargs)
        # The call goes first, so that one with bad arguments fails as it always would.
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if internals.ends_recomputation(error):
                self._note(func, args, kwargs)
            raise
        found = self._note(func, args, kwargs)
        if found is None or not isinstance(result, Tensor) or result.grad_fn is None:
            return result
        return self._hooked(result, found)

    def _note(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Lookups | None:
        try:
            with internals.without_function_modes():
                found = LOOKUPS[func](*args, **kwargs)
        except TypeError:
            # An overload that no op has, such as addmm with its factors first.
            return None
        if found:
            self._count([found.forward])
        return found

    def _hooked(self, result: Tensor, found: Lookups) -> Tensor:
        """`result`, which now notes its backward problems each time that autograd comes to it."""
        result = internals.without_base(result)
        index = result.output_nr

        def hook(grads: Sequence[Tensor | None]) -> None:
            if self in internals.watchers and (grad := grads[index]) is not None:
                with internals.without_function_modes():
                    self._count(found.backward(grad))

        if result.grad_fn:
            result.grad_fn.register_prehook(hook)
        return result

    def _count(self, lookups: Iterable[Lookup]) -> None:
        with self._lock:
            self._calls.update(lookups)

    def entries(self) -> list[Entry]:
        entries = [
            Entry(kernel, problem.shape, problem.dtype, problem.options, calls)
            for (kernel, problem), calls in self._calls.items()
        ]
        return sorted(entries, key=lambda e: (e.kernel, e.shape, e.dtype, str(e.options)))


def _checked(entries: list[Entry]) -> list[Entry]:
    # Past this function, `record` and contextlib lies the caller's `with`.
    if not entries:
        warnings.warn(
            "tunekit.record saw no softmax, layernorm or matrix product that its kernels take: "
            "those of plain bf16, fp16 or fp32 tensors, on this thread, under no dispatch mode",
            stacklevel=4,
        )
    if len(entries) <= file.MAX_ROWS:
        return entries
    warnings.warn(
        f"tunekit.record saw {len(entries)} problems, and keeps the {file.MAX_ROWS} with most work",
        stacklevel=4,
    )
    kept = set(sorted(entries, key=_work)[-file.MAX_ROWS :])
    return [entry for entry in entries if entry in kept]


def _work(entry: Entry) -> int:
    batch = entry.options.count("batch") if "batch" in entry.options else 1
    return entry.calls * batch * math.prod(entry.shape)
