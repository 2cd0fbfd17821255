"""The engine process: obeys the supervisor's commands, and steps the engine between them."""

import itertools
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import msgspec

from rollout_spool.errors import WeightsError
from rollout_spool.request import Request
from rollout_spool.result import Span
from rollout_worker import ipc as m
from rollout_worker.engines.base import Engine, Sample, Sequence
from rollout_worker.runner import witness
from rollout_worker.runner.checkpoints.prepare import Prepared, Preparer
from rollout_worker.runner.expansion import expand

_PROBE_RUN = -1
_HEALTH_EVERY_S = 2.0
_REPORT_EVERY_S = 0.1
_OUTPUTS_IN_A_MESSAGE = 64  # so that decoding one never holds up the supervisor's heartbeat


@dataclass(slots=True)
class _Running:
    run: int
    index: int
    sequence: Sequence
    wants_text: bool
    spans: list[Span] | None  # those that have ended, if it follows its run


CommandQueue = queue.SimpleQueue[m.Command | Future[Prepared] | None]


class EngineRunner:
    def __init__(self, engine: Engine, commands: CommandQueue, send: Callable[..., None]) -> None:
        self._engine = engine
        self._commands = commands
        self._send = send
        self._preparer = Preparer(engine.inspect, engine.settings)
        self._loaded: Prepared | None = None
        self._ids = itertools.count()
        self._running: dict[int, _Running] = {}  # by sequence id
        self._steps = 0
        self._reported_at = self._load_began_at = 0.0

    def serve(self) -> None:
        while True:
            if self._running and self._commands.empty():
                self._report(self._step())
                continue
            try:
                command = self._commands.get(timeout=_HEALTH_EVERY_S)
            except queue.Empty:
                self._engine.health()
                continue
            match command:
                case m.Load():  # the engine steps on until they are ready
                    self._load_began_at = time.monotonic()
                    self._preparer.prepare(command.weights).add_done_callback(self._commands.put)
                case Future():
                    self._load(command)
                case m.Prefetch():
                    self._preparer.prefetch(command.weights)
                case m.Add():
                    self._add(command)
                case m.Abort():
                    self._abort(command.run)
                case m.Sleep():
                    self._send(m.Slept(self._engine.sleep()))
                case m.Wake():
                    self._engine.wake()
                    self._send(m.Woke())
                case None:
                    return

    def _load(self, preparation: Future[Prepared]) -> None:
        try:
            new = preparation.result()
        except WeightsError as error:
            self._send(m.LoadRefused(m.Failure.of(error, "weights_invalid")))
            return
        old, engine = self._loaded, self._engine
        same_base = old is not None and old.base_id == new.base_id
        if old and old.model.signature != new.model.signature:
            before, after = old.model.signature_parts, new.model.signature_parts
            keys = sorted({key for key, _ in before.items() ^ after.items()})
            self._send(
                m.NeedsRestart(f"the new checkpoint differs in {', '.join(keys) or 'its config'}")
            )
            return
        if old and not engine.can_swap_to(new.model, same_base=same_base):
            self._send(m.NeedsRestart("the engine cannot make this swap in place"))
            return
        if self._running:
            for sequence_id, count in engine.progress().items():
                self._end_span(self._running[sequence_id], count)
        try:  # any error from here on ends the process, which may hold a mixture
            engine.load(new.model, same_base=same_base)
        finally:
            new.check_unchanged()
        self._loaded = new
        self._preparer.release_all_but(new.model)
        gap, held_back = self._hear_witness(new)
        self._send(
            m.Loaded(
                new.weights_id,
                engine.dtype,
                time.monotonic() - self._load_began_at,
                gap,
                engine.max_sequences,
            )
        )
        self._report(held_back)

    def _hear_witness(self, loaded: Prepared) -> tuple[float | None, list[m.Output]]:
        """The gap, and the samples that finished meanwhile, which must wait for the verdict."""
        if loaded.witness is None:
            return None, []
        probe = witness.probe(next(self._ids), loaded.witness, self._engine)
        self._running[probe.id] = _Running(_PROBE_RUN, 0, probe, False, None)
        self._engine.add([probe])
        outputs = []
        while probe.id in self._running:
            outputs += self._step()
        [heard] = [output for output in outputs if output.run == _PROBE_RUN]
        outputs.remove(heard)
        return witness.judge(loaded.witness, heard.logprobs, self._engine), outputs

    def _end_span(self, running: _Running, end: int) -> None:
        assert self._loaded
        if (spans := running.spans) is not None and end > (start := spans[-1].end if spans else 0):
            assert self._loaded.version is not None
            spans.append(Span(start, end, self._loaded.version, self._loaded.weights_id))

    def _add(self, command: m.Add) -> None:
        assert self._loaded
        request = msgspec.json.decode(command.request, type=Request)
        try:
            context = self._engine.max_model_len
            work = expand(request, command.seeds, self._loaded.model, context, self._ids)
            for index, sequence in work.sequences.items():
                self._running[sequence.id] = _Running(
                    command.run,
                    index,
                    sequence,
                    request.return_text,
                    [] if request.follow else None,
                )
            self._engine.add(list(work.sequences.values()))
        except Exception as error:
            self._abort(command.run)
            self._send(m.Rejected(command.run, m.Failure.of(error, "engine_error")))
        else:
            self._send(m.Accepted(command.run, work.prompts, work.skipped))

    def _abort(self, run: int) -> None:
        if ids := [key for key, running in self._running.items() if running.run == run]:
            self._engine.abort(ids)
            for key in ids:
                del self._running[key]

    def _step(self) -> list[m.Output]:
        self._steps += 1
        outputs = []
        for sample in self._engine.step():
            if (running := self._running.get(sample.id)) and sample.error:
                self._abort(running.run)
                self._send(m.Rejected(running.run, m.Failure.of(sample.error, "engine_error")))
            elif running:
                outputs.append(self._output(sample))
        return outputs

    def _output(self, sample: Sample) -> m.Output:
        running = self._running.pop(sample.id)
        self._end_span(running, len(sample.token_ids))
        sequence, last = running.sequence, sample.token_ids[-1]
        stop_reason: int | str | None = None
        if sample.finish_reason == "stop":
            stop_reason = last
            if last not in sequence.stop_ids and sequence.find_stop:
                stop_reason = sequence.find_stop(sample.token_ids)
        return m.Output(
            run=running.run,
            index=running.index,
            token_ids=sample.token_ids,
            logprobs=sample.logprobs,
            finish_reason=sample.finish_reason,
            stop_reason=stop_reason,
            top=sample.top,
            kept_ids=sample.kept_ids,
            spans=running.spans,
            text="" if running.wants_text else None,
        )

    def _report(self, outputs: list[m.Output]) -> None:
        assert self._loaded
        now = time.monotonic()
        if outputs or now - self._reported_at > _REPORT_EVERY_S:
            for start in range(0, len(outputs) or 1, _OUTPUTS_IN_A_MESSAGE):
                chunk = outputs[start : start + _OUTPUTS_IN_A_MESSAGE]
                self._send(m.Stepped(self._steps, chunk), self._loaded.model)
                self._steps = 0
            self._reported_at = now
