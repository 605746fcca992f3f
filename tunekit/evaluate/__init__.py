"""Turning configs into trials: compile, then predict or check and time."""
