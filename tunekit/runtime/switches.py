"""The environment variables that steer the ops. Each is read when it is needed."""

import os

from tunekit.core.errors import choose


def strict() -> bool:
    return os.environ.get("TUNEKIT_STRICT", "").strip().lower() in ("1", "true", "yes", "on")


def on_miss() -> str:
    word = os.environ.get("TUNEKIT_ON_MISS") or "predict"
    return choose("TUNEKIT_ON_MISS", word, ("predict", "tune", "error"))
