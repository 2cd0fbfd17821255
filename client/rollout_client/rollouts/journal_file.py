"""A rollout's journal in the spool: the file `<rollout>.<generation>` in its task's folder.

Each file has one writer. To take a journal over, or to cut it, a process writes the next generation
and removes the last. A frozen process that comes back then finds its own file gone, and stops.
"""

import dataclasses
import re
from collections.abc import Container
from contextlib import suppress

from rollout_client.agents import journal
from rollout_client.agents.journal import Answered, Closing, JournalEncoder, Opening
from rollout_client.rollouts.finished import FinishedRollout
from rollout_spool.fs.files import is_gone
from rollout_spool.fs.layout import Spool, spool_errors
from rollout_spool.queue.streams import JournalFolder, RolloutId


class TakenOverError(Exception):
    """Another process has the journal now, or the stream has removed it."""


class JournalFile:
    """Making one only reads. Calls block on the filesystem, and must not overlap.

    After a `DiskError`, call `save` until it works.
    """

    def __init__(self, spool: Spool, journals: JournalFolder, number: int) -> None:
        self.attempt = 0
        self.calls: list[Answered] = []
        self.closing: Closing | None = None
        self._spool, self._folder, self._number = spool, journals.within(spool), number
        self._rollout = RolloutId(journals.task, number)
        self._encoder: JournalEncoder | None = None  # while our own file is whole and up to date
        with spool_errors(spool):
            self._generations, data = self._newest()
        for entry in journal.read_entries(data, self._rollout.name):
            if isinstance(entry, Opening):
                self.attempt = entry.attempt
            elif isinstance(entry, Answered):
                self.calls.append(entry)
            else:
                self.closing = entry

    @property
    def exists(self) -> bool:
        return bool(self._generations)

    def finished(self) -> FinishedRollout | None:
        if self.closing is None:
            return None
        return FinishedRollout.of(self._rollout, self.calls, self.closing)

    def add(self, entry: Answered | Closing) -> None:
        if isinstance(entry, Answered):
            self.calls.append(entry)
        else:
            self.closing = entry
        encoder, self._encoder = self._encoder, None
        if encoder is None:
            self.save()
            return
        with spool_errors(self._spool):
            try:
                self._folder.append(self._file(self._generations[-1]), encoder.frame(entry))
            except OSError as error:
                if is_gone(error):
                    raise TakenOverError from None
                raise
        self._encoder = encoder

    def drop(self, void: Container[Answered]) -> None:
        """Remove these calls, and the end."""
        earlier, self.calls, self.closing = self.calls, [], None
        kept_before = [0]
        for call in earlier:
            if call not in void:
                after = kept_before[min(call.after, len(kept_before) - 1)]
                self.calls.append(dataclasses.replace(call, after=after))
            kept_before.append(len(self.calls))
        self.save()

    def begin_afresh(self) -> None:
        self.attempt += 1
        self.drop(set(self.calls))

    def save(self) -> None:
        """Write all of it as the next generation."""
        self._encoder, encoder = None, JournalEncoder(self._rollout.name)
        entries: list[journal.Entry] = [Opening(self.attempt), *self.calls]
        entries += [self.closing] if self.closing else []
        data = b"".join([journal.MAGIC, *map(encoder.frame, entries)])
        generation = max(self._generations, default=-1) + 1
        with spool_errors(self._spool):
            try:
                is_ours = self._spool.put_new(
                    self._folder, self._file(generation), data, sync=False
                )
            except FileNotFoundError:
                is_ours = False
        if not is_ours:
            raise TakenOverError
        old, self._generations, self._encoder = self._generations, [generation], encoder
        for each in old:
            with suppress(OSError):  # a reader takes the newest, and the folder goes in the end
                self._folder.remove(self._file(each))

    def _newest(self) -> tuple[list[int], bytes]:
        """The generations that there are, in order, and the content of the last."""
        pattern = re.compile(rf"{self._number}\.(\d{{1,9}})")
        for _ in range(3):  # its writer may replace it as we read
            matches = filter(None, map(pattern.fullmatch, self._folder.names()))
            if not (generations := sorted(int(match[1]) for match in matches)):
                break
            if (data := self._folder.read(self._file(generations[-1]))) is not None:
                return generations, data
        return generations, b""

    def _file(self, generation: int) -> str:
        return f"{self._number}.{generation}"
