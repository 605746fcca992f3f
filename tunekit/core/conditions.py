"""The state that a card was in while it was measured."""

from msgspec import Struct


class Conditions(Struct, frozen=True, kw_only=True):
    """Each pair is the least and the most that was read, or null if the card does not tell."""

    sm_mhz: tuple[int, int] | None = None
    memory_mhz: tuple[int, int] | None = None
    temperature_c: tuple[int, int] | None = None
    throttle_reasons: tuple[str, ...] = ()
    # Set if throttling may have changed the ranking.
    warning: str | None = None
