"""Tasks, orders and sources' states as MessagePack in zstd, so reading one can run no code."""

import datetime
import io
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from decimal import Decimal
from enum import IntEnum
from fractions import Fraction
from typing import Any
from uuid import UUID

import msgspec
import zstandard
from msgspec.msgpack import Ext

from rollout_client.core.digests import SURROGATE
from rollout_spool.errors import RequestError

_PLAIN = {type(None), bool, float, str, bytes}


class _Tag(IntEnum):
    """Checkpoints hold these numbers."""

    TUPLE, SET, FROZENSET, MAPPING, LARGE_INT, PATH, DATE, DATETIME, ARRAY, SCALAR = range(10)
    IMAGE, TENSOR, ORDERED, COUNTER, DEFAULTS, DEQUE, DECIMAL, FRACTION, UUID = range(10, 19)
    BROKEN_TEXT = 19  # with a lone surrogate, which UTF-8 can't hold


_COLLECTIONS: dict[type, _Tag] = {tuple: _Tag.TUPLE, set: _Tag.SET, frozenset: _Tag.FROZENSET}
_TIMES = {datetime.date: _Tag.DATE, datetime.datetime: _Tag.DATETIME}
_MAPPINGS: dict[type, _Tag] = {OrderedDict: _Tag.ORDERED, Counter: _Tag.COUNTER}
_TEXTS: dict[type, _Tag] = {Decimal: _Tag.DECIMAL, Fraction: _Tag.FRACTION, UUID: _Tag.UUID}
_KINDS = {tag: kind for kind, tag in (_COLLECTIONS | _TEXTS).items()}
_DEFAULTS = {kind.__name__: kind for kind in (int, float, str, list, set, dict, deque, Counter)}


def pack(value: Any, name: str, purpose: str = "sent to agent workers") -> bytes:
    """`unpack` gives an equal value of the same types, but your own mapping becomes a dict."""
    try:
        data = msgspec.msgpack.encode(_as_data(value, name))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} can't be {purpose}: {error}") from None
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(data)


def unpack(data: bytes) -> Any:
    """Raises `ValueError` if it is damaged."""
    try:
        return _decode(zstandard.decompress(data))
    except (zstandard.ZstdError, msgspec.DecodeError, TypeError) as error:
        raise ValueError(str(error)) from None


def _as_data(value: Any, path: str) -> Any:
    kind = type(value)
    if kind is str and not value.isascii() and SURROGATE.search(value):
        return Ext(
            int(_Tag.BROKEN_TEXT), msgspec.msgpack.encode(value.encode(errors="surrogatepass"))
        )
    if kind in _PLAIN or (kind is int and value.bit_length() < 64):
        return value
    if kind is list:
        return [_as_data(item, f"{path}[{place}]") for place, item in enumerate(value)]
    if kind is dict and all(type(key) is str for key in value):
        return {key: _as_data(item, f"{path}[{key!r}]") for key, item in value.items()}
    tag, content = _tagged(value, path)
    return Ext(int(tag), msgspec.msgpack.encode(_as_data(content, path)))


def _tagged(value: Any, path: str) -> tuple[_Tag, Any]:
    kind = type(value)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind], list(value)
    if kind in _TIMES:
        return _TIMES[kind], value.isoformat()
    if kind is int:
        return _Tag.LARGE_INT, hex(value)
    if isinstance(value, Mapping):
        pairs = [list(pair) for pair in value.items()]
        if not isinstance(value, defaultdict):
            return _MAPPINGS.get(kind, _Tag.MAPPING), pairs
        for name, default in _DEFAULTS.items():
            if value.default_factory is default:
                return _Tag.DEFAULTS, [name, pairs]
        raise ValueError(f"{path} is a defaultdict with a function of your own. Give a dict")
    if kind is deque:
        return _Tag.DEQUE, [list(value), value.maxlen]
    if kind in _TEXTS:
        return _TEXTS[kind], str(value)
    if (kind.__module__, kind.__name__) == ("torch", "Tensor"):
        from safetensors.torch import save

        return _Tag.TENSOR, save({"tensor": value.detach().contiguous()})
    if isinstance(value, pathlib.Path):
        return _Tag.PATH, str(value)
    if kind.__module__ == "numpy" and hasattr(value, "dtype"):
        import numpy as np

        if value.dtype.hasobject:  # as pandas holds a list of messages
            return _Tag.ARRAY, [value.shape, value.ravel().tolist()]
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return _Tag.SCALAR if isinstance(value, np.generic) else _Tag.ARRAY, file.getvalue()
    if hasattr(value, "getbands"):  # a PIL image, whose `info` has its transparency and EXIF
        pixels, palette = value.tobytes(), value.palette and value.palette.mode
        info = {k: v for k, v in value.info.items() if type(v) in _PLAIN or k == "transparency"}
        colors = [value.getpalette(palette), palette] if palette else None
        return _Tag.IMAGE, [value.mode, value.size, pixels, colors, info]
    raise ValueError(
        f"{path} is a {kind.__name__}. Only data travels: numbers, text, bytes, lists, tuples, "
        "sets, dicts, paths, dates, arrays, tensors and PIL images. Build other objects from those"
    )


def _restored(tag: int, data: memoryview) -> Any:
    content = _decode(data)
    match _Tag(tag):
        case known if known in _KINDS:
            return _KINDS[known](content)
        case _Tag.ORDERED:
            return OrderedDict(content)
        case _Tag.COUNTER:
            return Counter(dict(content))
        case _Tag.DEFAULTS:
            return defaultdict(_DEFAULTS[content[0]], content[1])
        case _Tag.DEQUE:
            return deque(*content)
        case _Tag.BROKEN_TEXT:
            return content.decode(errors="surrogatepass")
        case _Tag.TENSOR:
            from safetensors.torch import load

            return load(content)["tensor"]
        case _Tag.MAPPING:
            return dict(content)
        case _Tag.LARGE_INT:
            return int(content, 16)
        case _Tag.PATH:
            return pathlib.Path(content)
        case _Tag.DATE:
            return datetime.date.fromisoformat(content)
        case _Tag.DATETIME:
            return datetime.datetime.fromisoformat(content)
        case _Tag.ARRAY:
            return _array(content)
        case _Tag.SCALAR:
            return _array(content)[()]
        case _Tag.IMAGE:
            return _image(*content)


def _array(content: Any) -> Any:
    import numpy as np

    if isinstance(content, bytes):
        return np.load(io.BytesIO(content), allow_pickle=False)
    shape, items = content
    return np.fromiter(items, object, len(items)).reshape(shape)


def _image(mode: str, size: tuple[int, int], pixels: bytes, colors: Any, info: Any) -> Any:
    from PIL import Image

    image = Image.frombytes(mode, size, pixels)
    if colors:
        image.putpalette(*colors)
    image.info = info
    return image


_decode = msgspec.msgpack.Decoder(ext_hook=_restored).decode
