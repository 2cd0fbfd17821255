"""Where a stream stands in its prompts, and the plain JSON that a checkpoint keeps of that."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, Protocol, runtime_checkable

import msgspec

from rollout_spool.errors import RequestError

_ALL_CHECKED = 4096
_END = object()


@runtime_checkable
class _Indexed(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class StreamState(msgspec.Struct, kw_only=True):
    format_version: int = 1
    settings: dict[str, Any]
    seed: int
    step: int | None = None  # of the last take
    stride: int = 1
    length: int | None = None  # of the prompts, if they have one
    read: int = 0  # how many prompts have been read
    digest: str = ""  # of the prompts that have been read
    open: dict[str, str] = {}  # the hash of each that has been read and not used, by its index


def fingerprint(value: Any) -> str:
    """Equal in every process, for all that a request can hold."""
    try:
        data = msgspec.msgpack.encode(value, enc_hook=_plain)
    except (TypeError, ValueError, OverflowError, RecursionError, OSError):
        data = type(value).__name__.encode()  # submitting it will say what is wrong
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy and torch
        return value.tolist()
    if hasattr(value, "getbands"):  # a PIL image
        return value.mode, value.size, value.getpalette(), value.tobytes()
    raise TypeError


def _is_checked(index: int) -> bool:
    """A restart reads these prompts again: the first few thousand, and then ever fewer."""
    return index % (1 << (index // _ALL_CHECKED).bit_length()) == 0


def read_state(given: Any, settings: dict[str, Any]) -> StreamState:
    try:
        state = msgspec.convert(given, StreamState)
        if state.format_version != 1 or not all(0 <= int(i) < state.read for i in state.open):
            raise ValueError("it is damaged, or from a later release")
    except ValueError as error:
        raise RequestError(f"`state` is not what `state_dict()` gave: {error}") from None
    for name in sorted(settings.keys() | state.settings.keys()):
        if (then := state.settings.get(name)) != (now := settings.get(name)):
            raise RequestError(
                f"`{name}` was {then!r} when `state` was saved, and is {now!r} now; give the same "
                "options, or start again without `state`"
            )
    return state


class Position:
    """Hands out each prompt once, and holds it until it has been used.

    `columns` are the request options that have a value for each prompt.
    """

    def __init__(self, prompts: Iterable[Any], columns: dict[str, Any], state: StreamState) -> None:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(
            prompts, Iterable | _Indexed
        ):
            raise RequestError("`prompts` must be a list, a dataset's column or a generator")
        self.open: dict[int, dict[str, Any]] = {}  # the request fields of each, by its index
        self.hashes: dict[int, str] = {}
        self.read, self.digest, self.exhausted = 0, "", False
        self._prompts: Any = prompts
        self._columns = columns
        self._error: Exception | None = None
        indexed = isinstance(prompts, _Indexed) and not hasattr(prompts, "iloc")  # pandas: labels
        self._iterator: Iterator[Any] | None = None if indexed else iter(prompts)
        self.length = len(prompts) if isinstance(prompts, Sized) else None
        for name, column in columns.items():
            if self.length is not None and len(column) != self.length:
                raise RequestError(f"`{name}` has {len(column)} values for {self.length} prompts")
        self._go_to(state)

    def advance(self) -> int | None:
        """Open the next prompt, and return its index. None means that there is none."""
        if self.exhausted or (fields := self._fields(index := self.read)) is None:
            self.exhausted = True
            return None
        self.open[index], self.hashes[index] = fields, fingerprint(fields)
        self._note(index, self.hashes[index])
        self.read += 1
        return index

    def close(self, index: int) -> None:
        del self.open[index], self.hashes[index]

    def _note(self, index: int, hashed: str) -> None:
        if _is_checked(index):
            self.digest = fingerprint([self.digest, hashed])

    def _fields(self, index: int) -> dict[str, Any] | None:
        """Call with rising indexes. A generator is run past those in between."""
        if self._iterator is None:
            prompt = self._prompts[index] if index < (self.length or 0) else _END
        elif self._error:  # a generator that has raised would now seem to be at its end
            raise self._error
        else:
            try:
                prompt = next(itertools.islice(self._iterator, index - self.read, None), _END)
            except Exception as error:
                self._error = error
                raise
        if prompt is _END:
            return None
        if short := [name for name, column in self._columns.items() if index >= len(column)]:
            raise RequestError(f"`{short[0]}` has no value for prompt {index}")
        return {"prompts": [prompt]} | {name: [c[index]] for name, c in self._columns.items()}

    def _go_to(self, state: StreamState) -> None:
        def refuse(how: str) -> RequestError:
            return RequestError(
                f"these are not the prompts that `state` was saved with: {how}. Give the same "
                "prompts in the same order, from the first on, or start again without `state`"
            )

        if None not in (state.length, self.length) and state.length != self.length:
            raise refuse(f"there are {self.length:,}, and there were {state.length:,}")
        unused = {int(index): hashed for index, hashed in state.open.items()}
        for index in range(state.read):
            if _is_checked(index) or index in unused or index == state.read - 1:
                if (fields := self._fields(index)) is None:
                    raise refuse(f"they end before prompt {index}")
                self.read, hashed = index + 1, fingerprint(fields)
                self._note(index, hashed)
                if index in unused:
                    if hashed != unused[index]:
                        raise refuse(f"prompt {index} differs")
                    self.open[index], self.hashes[index] = fields, hashed
        if self.digest != state.digest:
            raise refuse(f"one of the first {state.read:,} differs")
