"""A reply that repeats itself is easy to draft, so acceptance is measured without those."""

_RUN = 8
_MOST_REPEATED = 0.1


def is_looping(tokens: list[int]) -> bool:
    """Whether over a tenth of its runs of eight tokens have come before."""
    runs = [tuple(tokens[start : start + _RUN]) for start in range(len(tokens) - _RUN + 1)]
    return len(runs) - len(set(runs)) > _MOST_REPEATED * len(runs)
