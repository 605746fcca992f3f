"""Frozen values that every other layer shares. No I/O, no torch, no Triton."""
