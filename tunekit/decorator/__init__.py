"""`tunekit.autotune`: tuning anyone's Triton kernel on its first call."""

from tunekit.decorator.decorate import autotune

__all__ = ["autotune"]
