"""Short forms for people to read."""

from rollout_spool.errors import printable


def one_line(text: str, limit: int = 500) -> str:
    """Text from the spool, made unable to drive a terminal or to pass for a line of ours."""
    return printable(" ".join(text[:limit].split())) + "…" * (len(text) > limit)


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
