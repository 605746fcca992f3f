"""The analytic model: pure functions of a footprint and a device."""
