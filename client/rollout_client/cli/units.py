"""Durations and sizes as people type them."""

import re

from rollout_spool.errors import SetupError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def seconds(flag: str, text: str) -> float:
    return _read(flag, text, _SECONDS, "90s, 30m, 12h or 7d")


def size(flag: str, text: str) -> float:
    return _read(flag, text, _BYTES, "500MB or 20GiB")


def _read(flag: str, text: str, units: dict[str, int], examples: str) -> float:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([a-z]*)", text.lower())
    if match is None or match[2] not in units:
        raise SetupError(f"cannot read {text!r} as {flag}; write it like {examples}")
    return float(match[1]) * units[match[2]]
