"""Hashes that are equal in every process, and that stored states and ids hold."""

import dataclasses
import functools
import hashlib
import os
import re
from typing import Any

import msgspec

SURROGATE = re.compile(r"[\ud800-\udfff]")  # tools print them, and UTF-8 can't hold them


def fingerprint(value: Any) -> str:
    """Of data, by its content. Any other object counts by its type alone."""
    try:
        try:
            data = msgspec.msgpack.encode(_in_order(value), enc_hook=_plain)
        except OverflowError:  # an integer of over 64 bits, in a list of tokens or as a key
            data = msgspec.json.encode(_in_order(value), enc_hook=_plain)
    except (TypeError, ValueError, OverflowError, RecursionError, OSError):
        data = type(value).__name__.encode()  # whatever has to use it will say what is wrong
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def seed_from(hashed: str) -> int:
    """The first 53 bits of a fingerprint, which survive any JSON reader."""
    return int(hashed, 16) >> 11


def function_name(function: Any) -> str:
    """The same for a function, its partial, and the "module:function" that names it."""
    if isinstance(function, str):
        return function.replace(":", ".").rpartition(".")[2]
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def function_label(function: Any) -> str:
    """Its name, and a hash of any numbers and texts that a partial binds to it."""
    is_partial = isinstance(function, functools.partial)
    given = [*enumerate(function.args), *sorted(function.keywords.items())] if is_partial else []
    settings = [(key, value) for key, value in given if isinstance(value, str | int | float)]
    return function_name(function) + (f" {fingerprint(settings)}" if settings else "")


def _in_order(value: Any) -> Any:
    """A set of strings has another order in each process."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, dict):
        return {key: _in_order(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], int)):
        return [_in_order(item) for item in value]
    if isinstance(value, str) and not value.isascii() and SURROGATE.search(value):
        return value.encode(errors="surrogatepass")
    if isinstance(value, int) and value.bit_length() > 64:  # too large for MessagePack
        return hex(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        compared = (field.name for field in dataclasses.fields(value) if field.compare)
        return {name: _in_order(getattr(value, name)) for name in compared}
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy and torch
        return value.tolist()
    if hasattr(value, "getbands"):  # a PIL image
        return value.mode, value.size, value.getpalette(), value.tobytes()
    if hasattr(value, "model_dump"):  # pydantic
        return _in_order(value.model_dump())
    return type(value).__name__
