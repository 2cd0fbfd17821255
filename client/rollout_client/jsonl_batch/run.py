"""Keeps the workers supplied, and moves their records into the output.

A record is removed only after its rows are on disk. So whenever this is killed, each row is in the
output, in a request that the next run finds, or not yet asked for.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from rollout_client.client import RolloutClient
from rollout_client.core.deadline import Deadline
from rollout_client.core.durable import DurableRequest
from rollout_client.core.probe import Probe
from rollout_client.core.text import one_line
from rollout_client.jsonl_batch import chunks, state
from rollout_client.jsonl_batch.chunks import Chunk, ChunkLabel
from rollout_client.jsonl_batch.planner import Planner
from rollout_client.jsonl_batch.row import BadRow
from rollout_client.jsonl_batch.state import State
from rollout_spool.checkpoints import weights
from rollout_spool.errors import RequestError, RolloutError, WorkerError
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.roster import Roster
from rollout_spool.records.request import BACKGROUND_PRIORITY
from rollout_spool.records.result import Result

log = logging.getLogger(__name__)

_LEAST_SEQUENCES = 1024
_MOST_CHARACTERS = 2**27  # of the rows that are under way
_STEPS_IN_A_TURN = 256
_LOOK_EVERY_S = 1.0
_WORKERS_A_LOOK = 16  # a larger fleet is read less often


class BatchRun:
    """`options` are the command's own, which every row starts from."""

    def __init__(
        self, client: RolloutClient, planner: Planner, known: State, options: dict[str, Any]
    ) -> None:
        self._planner = planner
        self._output = planner.output
        self._state = known
        self._options = options
        self._requests = chunks.requests_of(client, known.batch_id)
        self._probe = Probe(self._requests, "row", "run the command again")
        self._told_of_restart = False
        self._roster = Roster(Spool(client.spool, create=False))
        self._under_way: dict[str, Chunk] = {}  # by request id
        self._written: list[DurableRequest[ChunkLabel]] = []
        self._sequences = self._characters = 0  # under way
        self._window, self._look_at = 0, -math.inf

    def finish(self, report: Callable[[str | None], None]) -> None:
        """Returns when every row is in the output.

        `report` is called at least once a second, with what the batch waits for, if it is held up.
        """
        labels = (request.label for request in self._requests.inherited)
        steps = self._planner.steps({label.first: label.rows for label in labels if label.rows})
        reading = True
        try:
            while reading or self._sequences:
                reading = reading and self._start_more(steps)
                self._take_arrivals(wait=self._sequences > 0 and not (reading and self._has_room()))
                self._output.sync()
                self._requests.release(self._written)
                self._written.clear()
                report(holdup.why if (holdup := self._requests.holdup) else None)
        finally:
            self._requests.stop_waiting()
        self._requests.sweep_all()

    def _start_more(self, steps: Iterator[Chunk | BadRow]) -> bool:
        """False means that the input has ended."""
        for _ in range(_STEPS_IN_A_TURN):
            if not self._has_room():
                break
            if (step := next(steps, None)) is None:
                return False
            if isinstance(step, BadRow):
                self._output.add(step.line.number, step.columns)
            else:
                self._start(step)
        return True

    def _has_room(self) -> bool:
        """Twice what the workers would claim, so that none waits for this process."""
        if time.monotonic() >= self._look_at:
            statuses = self._roster.serving()
            capacity = sum(status.room + status.sequences_left for status in statuses)
            self._window = max(_LEAST_SEQUENCES, 2 * capacity)
            pause_s = _LOOK_EVERY_S * max(1, len(statuses) / _WORKERS_A_LOOK)
            self._look_at = time.monotonic() + pause_s
        return self._sequences < self._window and self._characters < _MOST_CHARACTERS

    def _start(self, chunk: Chunk) -> None:
        batch_id = self._state.batch_id
        if all(self._output.has(row.line.number) for row in chunk.rows):
            self._requests.sweep(lambda label: label == chunk.label(batch_id))
            return
        try:
            fields = self._with_weights(chunk.fields(batch_id))
            request = self._requests.start(chunk.label(batch_id), fields)
        except RequestError as error:
            self._find_the_row(chunk, error)
            return
        self._under_way[request.request_id] = chunk
        self._sequences += chunk.sequences
        self._characters += chunk.characters

    def _take_arrivals(self, *, wait: bool) -> None:
        for turn in range(_STEPS_IN_A_TURN):
            if not (ended := self._requests.poll(_LOOK_EVERY_S / 2 if wait and not turn else 0)):
                return
            chunk = self._under_way.pop(ended.request_id)
            self._sequences -= chunk.sequences
            self._characters -= chunk.characters
            try:
                result = ended.result()
                self._check_weights(result)
            except WorkerError:  # the request stays queued
                raise
            except RolloutError as error:
                self._failed(chunk, ended, error)
            else:
                self._answered(chunk, result)
                self._requests.keep(ended)
                self._written.append(ended)

    def _check_weights(self, result: Result) -> None:
        known = self._state
        if known.weights_id is None:
            known.weights_id = result.weights_id
            state.write(state.path_beside(self._output.path), known)
        if result.weights_id != known.weights_id:
            raise weights.changed_error(known.weights_dir, known.weights_id, str(result.weights_id))

    def _answered(self, chunk: Chunk, result: Result) -> None:
        cause = result.provenance[0].restart_cause if result.provenance else None
        if cause and not self._told_of_restart:
            self._told_of_restart = True
            log.warning("a restart held up this batch, since %s", one_line(cause))
        for index, row in enumerate(chunk.rows):
            self._output.add(row.line.number, row.answered(result, index))

    def _failed(self, chunk: Chunk, ended: DurableRequest[ChunkLabel], error: RolloutError) -> None:
        self._requests.release([ended])
        if ended.inherited or error.code == "unknown_request":  # it may be from before a restart
            self._start(chunk)
            return
        label, fields = ChunkLabel(self._state.batch_id, 0, 0), self._with_weights(self._options)
        chat = self._planner.begins_with_chat()
        self._probe.confirm(error, label, fields, Deadline(None), chat=chat)
        self._find_the_row(chunk, error)

    def _find_the_row(self, chunk: Chunk, error: RolloutError) -> None:
        if len(chunk.rows) > 1:
            for half in chunk.halves():
                self._start(half)
        else:
            [row] = chunk.rows
            self._output.add(row.line.number, row.failed(error))

    def _with_weights(self, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {
            "weights_dir": self._state.weights_dir,
            "weights_id": self._state.weights_id,
            "priority": BACKGROUND_PRIORITY,
        }
