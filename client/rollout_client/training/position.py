"""Where a stream stands in its prompts, and which of them it has read and not yet used."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, Protocol, cast, runtime_checkable

from rollout_client.core.digests import fingerprint, seed_from
from rollout_client.training import sources
from rollout_client.training.state import SavedSource, StreamState
from rollout_spool.errors import RequestError

log = logging.getLogger(__name__)

_ALL_CHECKED = 4096
_END = object()


@runtime_checkable
class _Indexed(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Task:
    index: int
    item: Any  # as it was given
    columns: dict[str, Any]  # its own options
    hashed: str  # of both
    seed: int  # the same when it is drawn again, so that a long group is not traded for a short one
    content: str  # a hash of all that decides its group
    snapshot: str = ""  # of its item, if its source is saved and so can't give it again

    def fields(self) -> dict[str, Any]:
        """Of its request, if it is a single turn: a prompt, or a row that holds one."""
        if not isinstance(row := self.item, Mapping):
            return {"prompts": [row]} | self.columns
        if "prompt" not in row:
            names = ", ".join(map(repr, list(row)[:20]))
            raise RequestError(f"the row has no 'prompt', only {names}", "invalid_prompt")
        images = next((row[n] for n in ("images", "image") if row.get(n) is not None), None)
        own = {} if images is None else {"images": [images]}
        return {"prompts": [row["prompt"]]} | own | self.columns


def _is_checked(index: int) -> bool:
    """A restart reads these prompts again: the first few thousand, and then ever fewer."""
    return index % (1 << (index // _ALL_CHECKED).bit_length()) == 0


def _as_data(item: Any) -> Any:
    """A task of the user's own class counts by its attributes."""
    if isinstance(item, Mapping):
        return dict(item)
    is_plain = type(item).__module__ == "builtins" or hasattr(item, "tolist") or is_dataclass(item)
    is_plain = is_plain or isinstance(item, str | list | tuple) or hasattr(item, "model_dump")
    return item if is_plain else getattr(item, "__dict__", item)


def _other_prompts(how: str) -> RequestError:
    return RequestError(
        f"these are not the prompts that `state` was saved with: {how}. Give the same "
        "prompts in the same order, from the first on, or start again without `state`"
    )


class Position:
    """Hands out each prompt once, and holds it until it has been used.

    `columns` are the request options that have a value for each prompt. Ctrl-C may come at any
    call, so each change is one assignment. `saves` says that `saved_source` may be called.
    """

    def __init__(
        self,
        prompts: Iterable[Any],
        columns: dict[str, Any],
        state: StreamState,
        *,
        saves: bool = False,
    ) -> None:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(
            prompts, Iterable | _Indexed
        ):
            raise RequestError("the tasks must be a list, a dataset, its column or a generator")
        if hasattr(prompts, "iloc") and hasattr(prompts, "columns"):  # pandas would give the names
            prompts = cast(Any, prompts).to_dict("records")
        self.open: dict[int, Task] = {}  # by index
        self.spare: Task | None = None  # one that an earlier process used
        self.read, self.digest, self.exhausted = 0, "", False
        self._prompts: Any = prompts
        self._columns, self._state = columns, state
        self._is_saved = saves and sources.is_saved(prompts)
        self._identity = fingerprint(sources.identity(prompts)) if self._is_saved else ""
        self._has_read = False  # in this process
        self._last_used: Task | None = None
        is_loaded = self._load(state.source)
        indexed = isinstance(prompts, _Indexed) and not hasattr(prompts, "iloc")  # pandas: labels
        if self._is_saved and isinstance(prompts, Iterable):
            indexed = False
        self._iterator: Iterator[Any] | None = None if indexed else iter(prompts)
        self._fetched: dict[int, Any] = {}  # the iterator's last item, by its index
        self._error: BaseException | None = None
        self.length = sources.length_of(prompts) if indexed or not self._is_saved else None
        for name, column in columns.items():
            if self.length is not None and len(column) != self.length:
                raise RequestError(f"`{name}` has {len(column)} values for {self.length} prompts")
        if not is_loaded:
            self._go_to(state)

    def advance(self) -> Task | None:
        """Open the next prompt. None means that there is none."""
        if self.exhausted or (task := self._next_task(index := self.read)) is None:
            self.exhausted = True
            return None
        if self._is_saved and not self._has_read:
            self._source_state()  # refuse it now, and not at the first checkpoint
        self._has_read = True
        self.digest, self.open[index], self.read = self._digest_with(task), task, index + 1
        return task

    def close(self, index: int) -> None:
        self._last_used = self.open.get(index, self._last_used)
        self.open.pop(index, None)

    def saved_source(self, unused: dict[int, str]) -> SavedSource | None:
        """`unused` has more tasks' snapshots. This may open a task, so call it first."""
        if not self._is_saved:
            return None
        # Until a generator has started, its source may report another place than it will go on
        # from. And an item that was fetched just before a Ctrl-C must not be left out.
        if not self._error and (not self._has_read or self.read in self._fetched):
            self.advance()
        tasks = filter(None, [self._last_used or self.spare, *self.open.values()])
        texts = {task.index: task.snapshot for task in tasks} | unused
        by_index = {str(index): text for index, text in texts.items()}
        return SavedSource(self._identity, self._source_state(), by_index, self.exhausted)

    def is_used(self, index: int) -> bool:
        return index < self.read and index not in self.open

    def _digest_with(self, task: Task) -> str:
        return fingerprint([self.digest, task.hashed]) if _is_checked(task.index) else self.digest

    def _source_state(self) -> str:
        name = type(self._prompts).__name__
        return sources.snapshot(self._prompts.state_dict(), f"{name}.state_dict()")

    def _next_task(self, index: int) -> Task | None:
        return None if (item := self._item(index)) is _END else self._task(index, item)

    def _task(self, index: int, item: Any) -> Task:
        if short := [name for name, column in self._columns.items() if index >= len(column)]:
            raise RequestError(f"`{short[0]}` has no value for prompt {index}")
        columns = {name: [column[index]] for name, column in self._columns.items()}
        hashed = fingerprint({"prompts": [_as_data(item)]} | columns)
        seed = seed_from(fingerprint([self._state.seed, index]))
        content = fingerprint([hashed, self._state.drawn_with, seed])
        snapshot = sources.snapshot(item, f"tasks[{index}]") if self._is_saved else ""
        return Task(index, item, columns, hashed, seed, content, snapshot)

    def _item(self, index: int) -> Any:
        """Call with rising indexes. A generator is run past those in between."""
        if self._iterator is None:
            return self._prompts[index] if index < (self.length or 0) else _END
        if index not in self._fetched:
            if isinstance(self._error, Exception):
                raise self._error
            if self._error:
                raise RequestError(
                    f"the prompts' generator was interrupted at prompt {index}, and can't go on; "
                    "open a new stream with `state_dict()` and a new generator"
                )
            rest = itertools.islice(self._iterator, index - self.read, None)
            item, self._fetched = zip([index], itertools.chain(rest, [_END]), strict=False), {}
            try:  # one call both takes the item and stores it, so that Ctrl-C can't lose it
                self._fetched.update(item)
            except BaseException as error:
                if not self._fetched:  # a generator that has raised would seem to be at its end
                    self._error = error
                raise
        return self._fetched[index]

    def _load(self, saved: SavedSource | None) -> bool:
        """False means that the source must be run forward instead."""
        if saved is None or not self._is_saved:
            return False
        if saved.identity != self._identity:
            raise _other_prompts("their source, its length or its first row differs")
        state = self._state
        for key, text in saved.tasks.items():
            task = self._task(index := int(key), sources.restored(text))
            if key not in state.open:
                self.spare = task
            elif task.hashed == state.open[key]:
                self.open[index] = task
            else:
                raise _other_prompts(f"prompt {index} differs")
        sources.load_state(self._prompts, saved.state)
        # A loader that is read after its end starts another epoch.
        self.read, self.digest, self.exhausted = state.read, state.digest, saved.has_ended
        if self.exhausted:
            log.warning("the tasks' source had ended when `state` was saved, so it is not read")
        return True

    def _go_to(self, state: StreamState) -> None:
        if self.length is not None and self.length < (state.length or 0):
            raise _other_prompts(f"there are {self.length:,}, and there were {state.length:,}")
        unused = {int(index): hashed for index, hashed in state.open.items()}
        for index in range(state.read):
            if _is_checked(index) or index in unused or index == state.read - 1:
                if (task := self._next_task(index)) is None:
                    raise _other_prompts(f"they end before prompt {index}")
                self.read, self.digest = index + 1, self._digest_with(task)
                if index in unused:
                    if task.hashed != unused[index]:
                        raise _other_prompts(f"prompt {index} differs")
                    self.open[index] = task
                else:
                    self.spare = task
        if self.digest != state.digest:
            raise _other_prompts(f"one of the first {state.read:,} differs")
