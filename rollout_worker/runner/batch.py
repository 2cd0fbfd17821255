"""The sequences in the engine: whose each is, and how much of it the supervisor has been sent."""

import operator
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from rollout_spool.errors import RequestError, RolloutError
from rollout_spool.records.array_record import pack_experts
from rollout_spool.records.request import Request
from rollout_spool.records.result import Span
from rollout_worker import ipc
from rollout_worker.engines.base import Engine, Sample, Sequence


@dataclass(slots=True)
class _Running:
    """Its counts are of the tokens drawn by this engine, which follow `sequence.resumed` others."""

    attempt_id: int
    index: int
    sequence: Sequence
    wants_text: bool
    resumable: bool
    spans: list[Span] | None  # those that have ended and are unsent, if it follows its run
    in_spans: int = 0
    sent: int = 0
    counted: int = 0


class Batch:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running: dict[int, _Running] = {}  # by sequence id
        self._by_attempt: dict[int, set[int]] = defaultdict(set)
        self._work = ipc.Work()
        self._drafts_reported = 0, 0
        self._weights: dict[int, tuple[int | None, str, int | None]] = {}  # version, id and step

    def __bool__(self) -> bool:
        return bool(self._running)

    def add(
        self, attempt_id: int, request: Request | None, sequences: dict[int, Sequence], slot: int
    ) -> bool:
        """Start sequences, given by their place in the request. Returns whether they can resume."""
        text, follows = bool(request and request.return_text), request and request.follow
        resumable = bool(request and not request.completions and self._engine.can_resume(request))
        if slot:
            sequences = {index: replace(each, slot=slot) for index, each in sequences.items()}
        for index, sequence in sequences.items():
            spans: list[Span] | None = [] if follows else None
            self._running[sequence.id] = _Running(
                attempt_id, index, sequence, text, resumable, spans
            )
            self._by_attempt[attempt_id].add(sequence.id)
        self._engine.add(list(sequences.values()))
        return resumable

    def attempts_in(self, slot: int) -> set[int]:
        return {each.attempt_id for each in self._running.values() if each.sequence.slot == slot}

    def abort(self, attempt_id: int) -> None:
        if ids := sorted(self._by_attempt.pop(attempt_id, ())):
            self._engine.abort(ids)
            for sequence_id in ids:
                del self._running[sequence_id]

    def step(self) -> tuple[list[ipc.Output], dict[int, RolloutError]]:
        """The samples that finished, and the attempts that failed and have been aborted."""
        began, size = time.perf_counter(), len(self._running)
        samples = self._engine.step()
        seconds = time.perf_counter() - began
        self._work.steps += 1
        self._work.seconds += seconds
        self._work.sequence_seconds += seconds * size
        return self._collect(samples)

    def settle(self) -> tuple[list[ipc.Output], dict[int, RolloutError]]:
        """As `step`, for the step that the engine may have under way."""
        return self._collect(self._engine.settle())

    def _collect(self, samples: list[Sample]) -> tuple[list[ipc.Output], dict[int, RolloutError]]:
        outputs, errors = [], {}
        for sample in samples:
            running = self._running[sample.id]
            if sample.error:
                errors[running.attempt_id] = sample.error
            elif running.sequence.sampling.return_routed_experts and sample.routed_experts is None:
                message = f"the {self._engine.name} engine cannot give `return_routed_experts`"
                errors[running.attempt_id] = RequestError(message, "unsupported")
            else:
                outputs.append(self._finish(running, sample))
        for attempt_id in errors:
            self.abort(attempt_id)
        return outputs, errors

    def unfinished(
        self, attempt_id: int | None = None, but: Collection[int] = ()
    ) -> list[ipc.Output]:
        """The tokens drawn since the last call, for one attempt or for all `but` some."""
        ids = self._running if attempt_id is None else self._by_attempt.get(attempt_id, ())
        known = {
            key: running.sent
            for key in ids
            if (running := self._running[key]).resumable and running.attempt_id not in but
        }
        tails = self._engine.unfinished(known) if known else []
        return [self._output(self._running[tail.id], tail) for tail in tails if tail.token_ids]

    def name_weights(
        self, slot: int, weights_id: str, version: int | None, step: int | None
    ) -> None:
        """Call before they are loaded. It ends the spans of the slot's old weights."""
        for sequence_id, count in self._engine.progress().items() if self._running else ():
            if (running := self._running[sequence_id]).sequence.slot == slot:
                self._end_span(running, count)
        self._weights[slot] = version, weights_id, step

    def take_work(self) -> ipc.Work:
        """What the engine has done since the last call."""
        for sequence_id, count in self._engine.progress().items() if self._running else ():
            self._count(self._running[sequence_id], count)
        work, self._work = self._work, ipc.Work()
        before, self._drafts_reported = self._drafts_reported, self._engine.draft_counts()
        work.drafted, work.accepted = map(operator.sub, self._drafts_reported, before)
        work.occupancy = self._engine.occupancy()
        return work

    def _count(self, running: _Running, count: int) -> None:
        if running.attempt_id != ipc.PROBE_ID and count > running.counted:
            self._work.tokens += count - running.counted
            running.counted = count

    def _end_span(self, running: _Running, end: int) -> None:
        if running.spans is not None and end > running.in_spans:
            version, weights_id, step = self._weights[running.sequence.slot]
            assert version is not None
            start, running.in_spans, offset = running.in_spans, end, running.sequence.resumed
            running.spans.append(Span(offset + start, offset + end, version, weights_id, step))

    def _output(self, running: _Running, tail: Sample) -> ipc.Output:
        start = running.sequence.resumed + running.sent
        running.sent += len(tail.token_ids)
        self._end_span(running, running.sent)
        spans, running.spans = running.spans, None if running.spans is None else []
        where = running.attempt_id, running.index, start
        return ipc.Output(*where, tail.token_ids, tail.logprobs, tail.top, tail.kept_ids, spans)

    def _finish(self, running: _Running, sample: Sample) -> ipc.Output:
        sequence, token_ids = running.sequence, sample.token_ids
        del self._running[sequence.id]
        self._by_attempt[running.attempt_id].remove(sequence.id)
        if not self._by_attempt[running.attempt_id]:
            del self._by_attempt[running.attempt_id]
        self._count(running, len(token_ids))
        output = self._output(running, sample.after(running.sent) if running.sent else sample)
        output.finish_reason = sample.finish_reason
        if sample.finish_reason == "stop":
            output.stop_reason = token_ids[-1]
            if token_ids[-1] not in sequence.stop_ids and sequence.find_stop:
                output.stop_reason = sequence.find_stop(token_ids)
        if sequence.sampling.return_routed_experts:
            output.routed_experts = pack_experts(sample.routed_experts)
        if running.wants_text:
            earlier = sequence.prompt[len(sequence.prompt) - sequence.resumed :]
            output.text = earlier + token_ids if earlier else token_ids
        return output
