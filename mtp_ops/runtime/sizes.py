"""Arithmetic on sizes."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def clamp(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def bucket(size: int) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12, 16 and so on, so less than a third is padding."""
    power = next_power_of_two(size)
    return power * 3 // 4 if size <= power * 3 // 4 else power
