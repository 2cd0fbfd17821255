"""JSON from people: any usual encoding, but no ambiguity and no structure without bound."""

import codecs
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rollout_spool.errors import RequestError

MAX_DEPTH = 32
MAX_TOKENS = 2_000_000  # strings and brackets: decoded, each takes far more memory than its text
FORM = 'a request is one JSON object, as in {"prompts": ["first", "second"], "max_tokens": 8}'

_TOKEN = re.compile(
    rb'[^"\[\]{}NI]*+'  # skips a list of token ids at once, several times faster than a search
    rb'(?P<token>(?P<string>"(?:[^"\\]++|\\.)*+"?)(?P<colon>\s*+:)?|(?P<nan>NaN|Infinity)|.|\Z)',
    re.DOTALL,
)
_KEY_END = re.compile(rb'"\s*:')
_NESTED = re.compile(rb"\s*(?:(?P<object>\{)|\[\s*\[)")
_PIECE_BYTES = 4 * 2**20


class MalformedJSONError(RequestError):
    """Not JSON, or not yet: this is also how a file looks while it is being written."""


@dataclass(slots=True)
class _Level:
    key: str | None = None
    keys: set[str] = field(default_factory=set)
    items: int = 0


def decode(data: bytes, max_items_by_field: dict[str, int]) -> Any:
    """Decode `data`, after checking its limits without building anything."""
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            data = data.decode("utf-16").encode()
        data = data.removeprefix(codecs.BOM_UTF8)
        if is_small(data):  # most are, and the scan would cost several times the decoding
            with suppress(msgspec.DecodeError):
                value = msgspec.json.decode(data)
                if isinstance(value, dict) and len(value) == len(_KEY_END.findall(data)):
                    return value  # no key is repeated
        scan(data, max_items_by_field)
        return _in_pieces(data)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None
    except msgspec.DecodeError as error:
        raise MalformedJSONError(f"the file is not complete, valid JSON: {error}") from None
    except UnicodeError as error:
        raise MalformedJSONError(f"the file is not valid UTF-8: {error}") from None


def is_small(data: bytes) -> bool:
    """Whether it is one object, and too short and shallow to break a limit."""
    return len(data) < 2**14 and data.count(b"{") == 1 and data.count(b"[") < MAX_DEPTH


def _in_pieces(data: bytes | msgspec.Raw) -> Any:
    """One call for a large file would hold the GIL, and a worker's heartbeat, for a second."""
    if len(data) <= _PIECE_BYTES or not (nested := _NESTED.match(data)):
        return msgspec.json.decode(data)
    if nested["object"]:
        members = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        return {name: _in_pieces(value) for name, value in members.items()}
    return [_in_pieces(item) for item in msgspec.json.decode(data, type=list[msgspec.Raw])]


def scan(data: bytes, max_items_by_field: dict[str, int]) -> None:
    """Refuse repeated keys, NaN, and structure beyond the limits."""
    levels: list[_Level] = []
    closed = False
    for count, token in enumerate(_TOKEN.finditer(data)):
        if count > MAX_TOKENS:
            raise RequestError(f"the request holds over {MAX_TOKENS:,} strings and brackets")
        start = token.start("token")
        if token["nan"]:
            raise RequestError(f"{token['nan'].decode()} at byte {start} is not a JSON number")
        if (first := data[start : start + 1]) in (b"", b"N", b"I"):  # the end, or not JSON
            return
        if first in b"]}":
            del levels[-1:]
            closed = not levels
        elif closed and first in b"[{":
            raise MalformedJSONError(f"the file holds several JSON values, as JSONL does; {FORM}")
        elif token["colon"] and levels:
            level = levels[-1]
            level.key = key = msgspec.json.decode(token["string"])
            if key in level.keys:  # msgspec would take the last one, silently
                raise RequestError(f"the key {key[:80]!r} appears twice")
            level.keys.add(key)
        else:
            if len(levels) == 2 and (limit := max_items_by_field.get(levels[0].key or "")):
                levels[1].items += 1
                if levels[1].items > limit:
                    raise RequestError(f"`{levels[0].key}` has over {limit:,} items; split it")
            if first in b"[{":
                levels.append(_Level())
                if len(levels) > MAX_DEPTH:
                    raise RequestError(f"the request is nested over {MAX_DEPTH} levels deep")
