"""The record's files. Each is written whole, and none is deleted: a rollback moves them aside."""

import errno
import os
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from pathlib import Path

import msgspec

from rollout_client.core.digests import fingerprint
from rollout_client.training.record.lines import NO_STEP, Heading, RecordLine, encode
from rollout_spool.checkpoints import manifest
from rollout_spool.checkpoints.history import History
from rollout_spool.errors import RequestError
from rollout_spool.fs.files import nonce
from rollout_spool.fs.layout import Spool

ABANDONED = ".abandoned"  # `datasets` and globs pass over a name that begins with a dot


def files_in(folder: Path) -> list[Path]:
    prefixes = "scores-", "step-", "unscored-"
    return sorted(path for path in folder.glob("*.jsonl") if path.name.startswith(prefixes))


class RecordFolder:
    """Use it from one thread at a time."""

    def __init__(self, spool: Spool, path: str | os.PathLike[str]) -> None:
        self.path, self._spool = Path(path).expanduser().absolute(), spool
        self._headings: dict[Path, Heading | None] = {}  # a file's name decides what counts of it
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not os.access(self.path, os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, "it is not writable")
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # that must not stop a restart
                message = f"`log` must be a folder to write in, and {self.path} is not"
                raise RequestError(f"{message}: {error.strerror}") from None

    def add(
        self,
        heading: Heading,
        lines: list[RecordLine],
        replaces: Callable[[Heading], bool] = lambda _: False,
        since_step: int = 0,
    ) -> None:
        """First moves aside the files that it `replaces`, and those off their run's line.

        It trusts the run's history only from `since_step` on. Before that, the history may be that
        of a branch which the trainer has left for an older line.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        files = self.files(heading.run)  # before the history is read, which then knows them all
        head = heading.run and manifest.head_of((self._spool.checkpoints / heading.run).path)
        history = head.history if head else None
        for path, other in files.items():
            if replaces(other) or (other.weights_step >= since_step and _is_off(history, other)):
                with suppress(FileNotFoundError):  # an evaluation beside the stream has moved it
                    self.abandon(path)
        if lines:
            # Readers take the type of `reward` from the first lines of the first file.
            lines = sorted(lines, key=lambda line: line.reward is None)
            name = _name(heading, has_rewards=lines[0].reward is not None)
            path = self._abandoned(name) if _is_off(history, heading) else self.path / name
            _write(path, (encode(heading, line) for line in lines))

    def files(self, run: str) -> dict[Path, Heading]:
        known = self._headings
        self._headings = {path: known.get(path) or _heading(path) for path in files_in(self.path)}
        return {path: it for path, it in self._headings.items() if it and it.run == run}

    def abandoned_files(self, run: str) -> dict[Path, Heading]:
        headings = {path: _heading(path) for path in files_in(self.path / ABANDONED)}
        return {path: it for path, it in headings.items() if it and it.run == run}

    def abandon(self, path: Path) -> Path:
        self._headings.pop(path, None)  # another branch's file may take its name
        return path.replace(self._abandoned(path.name))

    def bring_back(self, path: Path, heading: Heading, without: Set[int] = frozenset()) -> None:
        """If some tasks are to be left out of an abandoned file, the rest is copied."""
        lines = _lines(path)
        if kept := [(line, data) for line, data in lines if line.index not in without]:
            place = self.path / _name(heading, has_rewards=kept[0][0].reward is not None)
            if len(kept) == len(lines):
                path.replace(place)
            else:
                _write(place, (data for _, data in kept))

    def _abandoned(self, name: str) -> Path:
        """One step may be abandoned many times."""
        (folder := self.path / ABANDONED).mkdir(exist_ok=True)
        return folder / name.replace(".jsonl", f"-{nonce()[:6]}.jsonl")


class _Brief(msgspec.Struct):
    index: int
    reward: float | None


def tasks_in(path: Path) -> set[int]:
    return {line.index for line, _ in _lines(path)}


def _lines(path: Path) -> list[tuple[_Brief, bytes]]:
    with path.open("rb") as file:
        return [(msgspec.json.decode(data, type=_Brief), data) for data in file]


def _is_off(history: History | None, heading: Heading) -> bool:
    """Whether a rollback has cut off its weights. A run forgets its oldest steps."""
    if history is None or heading.weights_step == NO_STEP:
        return False
    weights = heading.weights_step, heading.weights_id
    is_on = any((point.step, point.weights_id) == weights for point in history.points)
    return not is_on and heading.weights_step >= history.points[0].step


def _name(heading: Heading, *, has_rewards: bool) -> str:
    """The user's names are hashed, since `datasets` makes a split of a file with "test" in it."""
    digest = fingerprint([heading.name, heading.run, heading.weights_id])[:8]
    step = f"{max(heading.step, 0):06d}"
    stem = f"step-{step}-{heading.take:06d}" if heading.kind == "step" else f"scores-{step}"
    return f"{'' if has_rewards else 'unscored-'}{stem}-{digest}.jsonl"


def _heading(path: Path) -> Heading | None:
    """None for a file that has just gone, or that is not ours."""
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        return msgspec.json.decode(file.readline(), type=Heading)
    return None


def _write(path: Path, lines: Iterable[bytes]) -> None:
    for torn in path.parent.glob(f".{path.stem}.*.tmp"):  # a death in mid-write left it
        torn.unlink(missing_ok=True)
    staged = path.with_name(f".{path.stem}.{nonce()}.tmp")
    try:
        with staged.open("wb") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
