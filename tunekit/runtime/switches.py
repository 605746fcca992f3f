"""The environment variables that steer the ops and the decorator. Each is read when needed."""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from types import FunctionType

from tunekit.core.errors import InputError, choose
from tunekit.store import lock
from tunekit.store.sourcehash import module_name

# `os.environ.get` takes most of a microsecond to find that a name is not set.
_environment = os.environ._data  # type: ignore[attr-defined]
_STRICT = os.environ.encodekey("TUNEKIT_STRICT")


def strict() -> bool:
    return _STRICT in _environment and _is_on("TUNEKIT_STRICT")


def policy(default: str = "tune") -> str:
    """What a decorated or installed kernel does at a key with no winner."""
    word = os.environ.get("TUNEKIT_ON_MISS") or default
    return choose("TUNEKIT_ON_MISS", word, ("predict", "tune", "defer", "error"))


def on_miss() -> str:
    """The same for the ops. Their model's pick waits for nothing, and they never defer."""
    chosen = policy("predict")
    untimed = chosen == "defer" or (chosen == "tune" and frozen())
    return "predict" if untimed else chosen


def frozen() -> bool:
    return _is_on("TUNEKIT_FROZEN")


def lock_path() -> Path | None:
    return Path(path) if (path := os.environ.get("TUNEKIT_LOCK")) else None


def current_lock() -> lock.Lock | None:
    path = lock_path()
    if frozen() and not path:
        raise InputError("TUNEKIT_FROZEN needs a lock file, named in TUNEKIT_LOCK")
    return lock.opened(str(path), frozen()) if path else None


def excluded() -> list[str]:
    """Patterns for the names of the kernels that `install` leaves to Triton."""
    return os.environ.get("TUNEKIT_EXCLUDE", "").replace(",", " ").split()


def is_excluded(function: FunctionType, patterns: Iterable[str]) -> bool:
    names = function.__name__, f"{module_name(function)}.{function.__name__}"
    return any(fnmatchcase(name, each) for each in (*patterns, *excluded()) for name in names)


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() in ("1", "true", "yes", "on")
