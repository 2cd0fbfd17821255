"""The engine process's loop: obeys the supervisor's commands, and steps the engine between them."""

import itertools
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec

from rollout_spool.errors import WeightsError
from rollout_spool.request import Request
from rollout_worker import ipc
from rollout_worker.engines.base import Engine
from rollout_worker.runner import scratch, witness
from rollout_worker.runner.batch import Batch
from rollout_worker.runner.checkpoints.prepare import Prepared, Preparer
from rollout_worker.runner.expansion import Expansion, expand
from rollout_worker.runner.prompt_images import PromptImages

_HEALTH_EVERY_S = 2.0
_WORK_EVERY_S = 0.1
_OUTPUTS_IN_A_MESSAGE = 64  # so that decoding one never holds up the supervisor's heartbeat
_INLINE_BYTES = 16_384  # a larger request is tokenized on another thread, and delays nobody

# Besides commands it carries what other threads leave for the loop to do, and None to end it.
CommandQueue = queue.SimpleQueue[ipc.Command | Callable[[], None] | None]


class EngineRunner:
    def __init__(self, engine: Engine, commands: CommandQueue, send: Callable[..., None]) -> None:
        self._engine = engine
        self._commands = commands
        self._send = send
        self._preparer = Preparer(engine.inspect, engine.settings)
        self._tokenizers = ThreadPoolExecutor(4, "tokenizer")
        self._tokenizing: set[int] = set()  # attempt ids
        self._batch = Batch(engine)
        self._loaded: Prepared | None = None
        self._ids = itertools.count()
        self._tokens_every_s = min(1.0, engine.settings.progress_every_s / 5)
        self._work_sent_at = self._tokens_sent_at = 0.0

    def serve(self) -> None:
        while True:
            if self._batch and self._commands.empty():
                self._report(self._step())
                continue
            try:
                command = self._commands.get(timeout=_HEALTH_EVERY_S)
            except queue.Empty:
                self._engine.health()
                continue
            match command:
                case ipc.Load():  # the engine steps on until they are ready
                    load = partial(self._load, time.monotonic())
                    self._when_done(self._preparer.prepare(command.weights), load)
                case ipc.Prefetch():
                    self._preparer.prefetch(command.weights)
                case ipc.Add():
                    self._add(command)
                case ipc.Stop():
                    self._send_outputs(self._batch.unfinished(command.attempt_id))
                    self._abort(command.attempt_id)
                    self._send(ipc.Stopped(command.attempt_id))
                case ipc.Abort():
                    self._abort(command.attempt_id)
                case ipc.Sleep():
                    self._send(ipc.Slept(self._engine.sleep()))
                case ipc.Wake():
                    self._engine.wake()
                    self._send(ipc.Woke())
                case None:
                    return
                case _:
                    command()

    def _when_done(self, future: Future[Any], then: Callable[[Future[Any]], None]) -> None:
        future.add_done_callback(lambda _: self._commands.put(partial(then, future)))

    def _load(self, began_at: float, preparation: Future[Prepared]) -> None:
        if scratch.was_cleaned():
            self._send(ipc.NeedsRestart("its temporary folder has been cleaned"))
            return
        try:
            new = preparation.result()
        except WeightsError as error:
            self._send(ipc.LoadRefused(ipc.Failure.of(error, "weights_invalid")))
            return
        old, engine = self._loaded, self._engine
        same_base = old is not None and old.base_id == new.base_id
        if old and old.model.signature != new.model.signature:
            changed = old.model.signature_parts.items() ^ new.model.signature_parts.items()
            keys = ", ".join(sorted({key for key, _ in changed})) or "its config"
            self._send(ipc.NeedsRestart(f"the new checkpoint differs in {keys}"))
            return
        if old and not engine.can_swap_to(new.model, same_base=same_base):
            self._send(ipc.NeedsRestart("the engine cannot make this swap in place"))
            return
        self._batch.end_spans()
        try:  # any error from here on ends the process, which may hold a mixture
            engine.load(new.model, same_base=same_base)
        finally:
            new.check_unchanged()
        self._loaded = new
        self._batch.weights_id, self._batch.weights_version = new.weights_id, new.version
        self._preparer.release_all_but(new.model)
        gap, held_back = self._check_witness(new)
        seconds = time.monotonic() - began_at
        limits = engine.max_sequences, engine.max_model_len
        self._send(ipc.Loaded(new.weights_id, engine.dtype, seconds, gap, *limits))
        self._report(held_back)

    def _check_witness(self, loaded: Prepared) -> tuple[float | None, list[ipc.Output]]:
        """The gap, and the samples that finished meanwhile, which must wait for the verdict."""
        if loaded.witness is None:
            return None, []
        gaps, outputs = [], list[ipc.Output]()
        for probe in witness.probes(loaded.witness, loaded.model, self._engine, self._ids):
            self._batch.add(ipc.PROBE_ID, None, {0: probe.sequence})
            while not (heard := [out for out in outputs if out.attempt_id == ipc.PROBE_ID]):
                outputs += self._step()
            outputs.remove(heard[0])
            gaps.append(witness.judge(loaded.witness, probe, heard[0].logprobs, self._engine))
        return max(gaps), outputs

    def _add(self, command: ipc.Add) -> None:
        assert self._loaded
        model, engine = self._loaded.model, self._engine
        images = PromptImages(engine, model, folder) if (folder := command.images_folder) else None

        def tokenize() -> Expansion:
            request = msgspec.json.decode(command.request, type=Request)
            drawn = command.drawn if command.drawn and engine.can_resume(request) else {}
            context = engine.max_model_len
            return expand(request, command.seeds, drawn, model, context, self._ids, images)

        def start(future: Future[Expansion]) -> None:
            if command.attempt_id in self._tokenizing:  # else it was aborted meanwhile
                self._tokenizing.remove(command.attempt_id)
                self._start(command.attempt_id, future.result)

        if len(command.request) <= _INLINE_BYTES and not images:
            self._start(command.attempt_id, tokenize)
        else:
            self._tokenizing.add(command.attempt_id)
            self._when_done(self._tokenizers.submit(tokenize), start)

    def _start(self, attempt_id: int, tokenized: Callable[[], Expansion]) -> None:
        try:
            work = tokenized()
            resumable = self._batch.add(attempt_id, work.request, work.sequences)
        except Exception as error:
            if scratch.was_cleaned():  # no fault of the request's
                raise
            self._batch.abort(attempt_id)
            self._send(ipc.Rejected(attempt_id, ipc.Failure.of(error, "engine_error")))
        else:
            self._send(ipc.Accepted(attempt_id, work.prompts, work.skipped, resumable))

    def _abort(self, attempt_id: int) -> None:
        self._tokenizing.discard(attempt_id)
        self._batch.abort(attempt_id)

    def _step(self) -> list[ipc.Output]:
        outputs, errors = self._batch.step()
        for attempt_id, error in errors.items():
            if attempt_id == ipc.PROBE_ID:
                raise error
            self._send(ipc.Rejected(attempt_id, ipc.Failure.of(error, "engine_error")))
        return outputs

    def _report(self, outputs: list[ipc.Output]) -> None:
        now, work = time.monotonic(), None
        if now - self._tokens_sent_at > self._tokens_every_s:
            self._tokens_sent_at = now
            outputs += self._batch.unfinished()
        if not self._batch or now - self._work_sent_at > _WORK_EVERY_S:
            self._work_sent_at, work = now, self._batch.take_work()
        self._send_outputs(outputs, work)

    def _send_outputs(self, outputs: list[ipc.Output], work: ipc.Work | None = None) -> None:
        for start in range(0, len(outputs) or bool(work), _OUTPUTS_IN_A_MESSAGE):
            assert self._loaded
            chunk = outputs[start : start + _OUTPUTS_IN_A_MESSAGE]
            self._send(ipc.Stepped(chunk, None if start else work), self._loaded.model)
