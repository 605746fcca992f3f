"""Integer rounding and sizes in words."""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, granule: int) -> int:
    return cdiv(value, granule) * granule


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def powers_of_2(low: int, high: int) -> tuple[int, ...]:
    """The powers of two from `low` to `high`, both included."""
    return tuple(1 << bit for bit in range(high.bit_length()) if 1 << bit >= low)


def bucket(count: int, least: int) -> int:
    """A count that varies from call to call, rounded up: to a power of two, then in eighths."""
    ceiling = max(next_power_of_2(count), least)
    return ceiling if ceiling <= 4096 else round_up(count, ceiling // 16)


def gibibytes(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:,.1f} GiB"
