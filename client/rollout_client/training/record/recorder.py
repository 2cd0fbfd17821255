"""What a stream and an evaluation tell their record."""

import functools
import logging
import os
import time

from rollout_client.training.groups import Made
from rollout_client.training.line import Standing
from rollout_client.training.position import Task
from rollout_client.training.record.figures import figures
from rollout_client.training.record.folder import RecordFolder
from rollout_client.training.record.lines import (
    NO_STEP,
    Heading,
    RecordLine,
    line_of_failure,
    lines_of,
)
from rollout_client.training.record.resuming import resume
from rollout_client.training.record.writer import RecordWriter
from rollout_client.training.state import StreamOpening, StreamState
from rollout_client.training.tally import Tally
from rollout_spool.checkpoints import manifest
from rollout_spool.checkpoints.weights import Weights
from rollout_spool.errors import RolloutError, printable
from rollout_spool.fs.layout import Spool

log = logging.getLogger(__name__)

_Path = str | os.PathLike[str] | None


class Recorder:
    """`state` is the stream's own, whose `takes` numbers the files. `path` may be None."""

    def __init__(self, spool: Spool, path: _Path, name: str, run: str, state: StreamState) -> None:
        self.metrics: dict[str, float] = {}
        self._folder = None if path is None else RecordFolder(spool, path)
        self._name, self._run, self._state = name, run, state
        self._writer, self._opened_at = RecordWriter(), time.time()
        self._open_tasks: set[int] | None = set(map(int, state.open))  # until a take is written
        self._openings = [*state.openings, StreamOpening(state.takes, self._opened_at)]
        self._since_step = 0 if state.step is None else state.step + 1
        self._take: int | None = None  # the one that the next three belong to
        self._began = 0.0
        self._now: Standing
        self._left_out: list[RecordLine] = []

    def waiting(self) -> None:
        """A take begins. If the last call raised, this one goes on with its take."""
        if self._take != self._state.takes:
            self._take, self._began, self._left_out = self._state.takes, time.monotonic(), []

    def stands_at(self, now: Standing) -> None:
        self._now = now

    def dropped(self, made: Made) -> None:
        if self._folder:
            self._left_out += lines_of(made, dropped=True)

    def failed(self, task: Task, error: RolloutError) -> None:
        if self._folder:
            self._left_out.append(line_of_failure(task, error))

    def took(self, made: list[Made], tally: Tally) -> None:
        """If Ctrl-C keeps the groups from the trainer, the next call replaces this one's file."""
        lines = [line for each in made for line in lines_of(each)] + self._left_out
        new = self._add(lines)
        found = {"step": new.step, "wait_s": new.wait_s} | figures(new.step, lines)
        found |= {"dropped": tally.dropped, "failed": tally.failed}
        self.metrics = {f"{self._name}/{key}": value for key, value in found.items()}

    def flush(self) -> None:
        """A take that raised has used up what it left out, so those tasks get a file too."""
        if self._take == self._state.takes and self._left_out:
            self._add(self._left_out)
            self._state.takes += 1
        self._writer.flush()

    def _add(self, lines: list[RecordLine]) -> Heading:
        self._state.openings = self._openings
        heading = Heading(
            kind="step",
            name=self._name,
            step=self._now.step,
            take=self._state.takes,
            run=self._run,
            weights_step=self._now.head.step or 0,
            weights_id=self._now.head.weights_id,
            opened_at=self._opened_at,
            time=time.time(),
            wait_s=time.monotonic() - self._began,
        )
        if self._folder:
            write = functools.partial(self._write, self._folder, heading, lines, self._state.step)
            self._writer.add(f"step {heading.step}", write)
        return heading

    def _write(
        self, folder: RecordFolder, new: Heading, lines: list[RecordLine], last_step: int | None
    ) -> None:
        last = new.step if last_step is None else last_step

        def replaces(other: Heading) -> bool:
            if (other.kind, other.name) != (new.kind, new.name):
                return False
            went_back_over = other.step > new.step or other.step == new.step < last
            return went_back_over or (other.take >= new.take and other.step >= last)

        if self._open_tasks is not None:
            resume(folder, new, self._openings, self._open_tasks)
            self._open_tasks = None
        self._since_step = min(self._since_step, new.weights_step)
        folder.add(new, lines, replaces, self._since_step)


class ScoreRecorder:
    """An evaluation has one file, which its own thread writes before it lets go of its work."""

    def __init__(self, spool: Spool, path: _Path, name: str, weights: Weights) -> None:
        self._folder = None if path is None else RecordFolder(spool, path)
        self._name, self._weights, self._opened_at = name, weights, time.time()
        runs, run = os.path.split(manifest.run_of(weights.location))
        self._run = run if runs == os.path.realpath(spool.checkpoints.path) else ""
        self._lines: list[RecordLine] = []

    def made(self, made: Made) -> None:
        if self._folder:
            self._lines += lines_of(made)

    def failed(self, task: Task, error: RolloutError) -> None:
        if self._folder:
            self._lines.append(line_of_failure(task, error))

    def write(self) -> None:
        if self._folder is None:
            return
        step = NO_STEP if self._weights.step is None else self._weights.step
        heading = Heading(
            kind="evaluation",
            name=self._name,
            step=step,
            run=self._run,
            weights_step=step,
            weights_id=self._weights.weights_id,
            opened_at=self._opened_at,
            time=time.time(),
            wait_s=time.time() - self._opened_at,
        )
        try:
            lines = sorted(self._lines, key=lambda line: line.index)
            self._folder.add(heading, lines, since_step=step)
        except OSError as error:
            log.warning("the record lacks the evaluation %s: %s", self._name, printable(str(error)))
