"""The environment variables that steer the ops and the decorator. Each is read when needed."""

import os

from tunekit.core.errors import choose


def strict() -> bool:
    return os.environ.get("TUNEKIT_STRICT", "").strip().lower() in ("1", "true", "yes", "on")


def on_miss(default: str = "predict") -> str:
    word = os.environ.get("TUNEKIT_ON_MISS") or default
    return choose("TUNEKIT_ON_MISS", word, ("predict", "tune", "error"))
