"""Keeps the workers supplied, and moves their records into the output.

A record is removed only after its rows are on disk. So whenever this is killed, each row is in the
output, in a request that the next run finds, or not yet asked for.
"""

import logging
import math
import re
import time
from collections.abc import Callable
from typing import Any

from rollout_client.client import RolloutClient
from rollout_client.core.reasons import restart_advice
from rollout_client.core.submission import Submission, discard
from rollout_client.core.submitter import Submitter
from rollout_client.core.text import one_line
from rollout_client.core.waiter import Waiter
from rollout_client.jsonl_batch import chunks, state
from rollout_client.jsonl_batch.chunks import Chunk
from rollout_client.jsonl_batch.planner import BadRow, Planner
from rollout_client.jsonl_batch.row import for_text
from rollout_client.jsonl_batch.state import State
from rollout_spool.checkpoints import weights
from rollout_spool.errors import EngineError, RequestError, RolloutError, WorkerError
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.roster import Roster
from rollout_spool.records.request import BACKGROUND_PRIORITY
from rollout_spool.records.result import Result

log = logging.getLogger(__name__)

GREETING = [{"role": "user", "content": "Hi"}]

_LEAST_SEQUENCES = 1024
_MOST_CHARACTERS = 2**27  # of the rows that are under way
_STEPS_IN_A_TURN = 256
_LOOK_EVERY_S = 1.0
_WORKERS_A_LOOK = 16  # a larger fleet is read less often
_PLACE_IN_REQUEST = re.compile(r"\bprompt \d+")


def discard_requests(spool: Spool, batch_id: str) -> None:
    for first, count in chunks.left_in(spool, batch_id):
        discard(spool, chunks.request_id(batch_id, first, count))


class Run:
    """`options` are the command's own, which every row starts from."""

    def __init__(
        self,
        client: RolloutClient,
        waiter: Waiter,
        planner: Planner,
        known: State,
        options: dict[str, Any],
    ) -> None:
        self._client = client
        self._spool = Spool(client.spool, create=False)
        self._submitter = Submitter(self._spool)
        self._planner = planner
        self._output = planner.output
        self._state = known
        self._options = options
        self._control_id = chunks.request_id(known.batch_id, 0, 0)
        self._options_work = self._told_of_restart = False
        self._waiter = waiter
        self._roster = Roster(self._spool)
        self._under_way: dict[str, Chunk] = {}  # by request id
        self._written: list[Submission] = []
        self._sequences = self._characters = 0  # under way
        self._window, self._look_at = 0, -math.inf

    def finish(self, report: Callable[[str | None], None]) -> None:
        """Returns when every row is in the output.

        `report` is called at least once a second, with what the batch waits for, if it is held up.
        """
        discard(self._spool, self._control_id)
        steps = self._planner.steps(dict(chunks.left_in(self._spool, self._state.batch_id)))
        reading = True
        while reading or self._sequences:
            for _ in range(_STEPS_IN_A_TURN):
                if not (reading and self._has_room()):
                    break
                if (step := next(steps, None)) is None:
                    reading = False
                elif isinstance(step, BadRow):
                    self._output.add(step.line.number, step.columns)
                else:
                    self._start(step)
            self._take_arrivals(wait=self._sequences > 0 and not (reading and self._has_room()))
            self._output.sync()
            while self._written:
                self._written.pop().remove()
            report(holdup.why if (holdup := self._waiter.holdup) else None)
        discard_requests(self._spool, self._state.batch_id)

    def _has_room(self) -> bool:
        """Twice what the workers would claim, so that none waits for this process."""
        if time.monotonic() >= self._look_at:
            statuses = [w.status for w in self._roster.look() if w.serving and w.status]
            capacity = sum(status.room + status.sequences_left for status in statuses)
            self._window = max(_LEAST_SEQUENCES, 2 * capacity)
            pause_s = _LOOK_EVERY_S * max(1, len(statuses) / _WORKERS_A_LOOK)
            self._look_at = time.monotonic() + pause_s
        return self._sequences < self._window and self._characters < _MOST_CHARACTERS

    def _start(self, chunk: Chunk) -> None:
        if all(self._output.has(row.line.number) for row in chunk.rows):
            self._discard(chunk)
            return
        if not chunk.inherited:
            fields = self._with_weights(chunk.fields(self._state.batch_id))
            try:
                self._submitter.submit(fields, self._id(chunk), split=False, search=False)
            except RequestError as error:
                self._find_the_row(chunk, error)
                return
        self._expect(chunk)

    def _expect(self, chunk: Chunk) -> None:
        try:  # this queues an inherited request, if its submitter died half way
            self._waiter.add(Submission(self._spool, self._id(chunk)))
        except RequestError as error:
            self._failed(chunk, error)
            return
        self._under_way[self._id(chunk)] = chunk
        self._sequences += chunk.sequences
        self._characters += chunk.characters

    def _take_arrivals(self, *, wait: bool) -> None:
        for turn in range(_STEPS_IN_A_TURN):
            if not (ended := self._waiter.poll(_LOOK_EVERY_S / 2 if wait and not turn else 0)):
                return
            chunk = self._under_way.pop(ended.request_id)
            self._sequences -= chunk.sequences
            self._characters -= chunk.characters
            try:
                result = ended.result(None)
            except WorkerError:
                raise
            except RolloutError as error:
                self._failed(chunk, error)
            else:
                self._answered(chunk, result)
                self._written.append(ended)

    def _answered(self, chunk: Chunk, result: Result) -> None:
        known = self._state
        if known.weights_id is None:
            known.weights_id = result.weights_id
            state.write(state.path_beside(self._output.path), known)
        if result.weights_id != known.weights_id:
            self._discard(chunk)
            raise weights.changed_error(known.weights_dir, known.weights_id, str(result.weights_id))
        self._tell_of_restart(result)
        for index, row in enumerate(chunk.rows):
            self._output.add(row.line.number, row.answered(result, index))

    def _tell_of_restart(self, result: Result) -> None:
        for source in () if self._told_of_restart else result.provenance[:1]:
            if advice := restart_advice(cause := source.restart_cause or ""):
                self._told_of_restart = True
                log.warning(
                    "%s restarted its engine for this batch, since %s%s",
                    *(one_line(source.worker_id, 60), one_line(cause), advice),
                )

    def _failed(self, chunk: Chunk, error: RolloutError) -> None:
        self._discard(chunk)
        if chunk.inherited or error.code == "unknown_request":  # its cause may have been mended
            self._start(Chunk.of(chunk.rows))
        elif isinstance(error, RequestError | EngineError):
            self._check_control(again=isinstance(error, EngineError))
            self._find_the_row(chunk, error)
        else:
            raise error

    def _find_the_row(self, chunk: Chunk, error: RolloutError) -> None:
        if len(chunk.rows) > 1:
            for half in chunk.halves():
                self._start(half)
        else:
            [row] = chunk.rows
            message = _PLACE_IN_REQUEST.sub("the prompt", error.message, count=1)
            self._output.add(row.line.number, row.failed(RolloutError(message, error.code)))

    def _check_control(self, *, again: bool) -> None:
        """Raises if a harmless prompt fails too, since then no row is at fault."""
        if again or not self._options_work:
            options, is_chat = self._options, self._planner.begins_with_chat()
            fields = self._with_weights(options if is_chat else for_text(options))
            fields |= {
                "prompts": [GREETING if is_chat else "Hi"],
                "max_tokens": max(1, options.get("min_tokens", 0)),
            }
            try:
                self._client.generate(**fields, request_id=self._control_id)
            except (RequestError, EngineError) as error:
                discard(self._spool, self._control_id)
                cause = _PLACE_IN_REQUEST.sub("a test prompt", error.message, count=1)
                error.message = f"no row can be served with these options and weights: {cause}"
                raise
            self._options_work = True

    def _with_weights(self, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {
            "weights_dir": self._state.weights_dir,
            "weights_id": self._state.weights_id,
            "priority": BACKGROUND_PRIORITY,
        }

    def _discard(self, chunk: Chunk) -> None:
        discard(self._spool, self._id(chunk))

    def _id(self, chunk: Chunk) -> str:
        return chunk.request_id(self._state.batch_id)
