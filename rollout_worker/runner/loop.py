"""The engine process's loop: obeys the supervisor's commands, and steps the engine between them."""

import itertools
import queue
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from rollout_spool.errors import RequestError, RolloutError, WeightsError
from rollout_spool.records.request import Request
from rollout_worker import ipc, scratch
from rollout_worker.checkpoints.prepare import Prepared, Preparer
from rollout_worker.engines.base import Engine, SwapError
from rollout_worker.faults import Fault, is_out_of_memory
from rollout_worker.model import Model
from rollout_worker.runner import swap_proof, witness
from rollout_worker.runner.batch import Batch
from rollout_worker.runner.decode_check import check_decoding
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
        self._tokenizing: dict[int, int] = {}  # the slot of each attempt
        self._batch = Batch(engine)
        self._loaded: Prepared | None = None  # the latest; all slots share its base and vocabulary
        self._slots: dict[int, Model] = {}
        self._swapped = False
        self._passed_far = False  # the long witness tests the architecture, so once is enough
        self._checked: str | None = None  # see `ipc.Loaded`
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
                    self._checked = command.checked
                    load = partial(self._load, command, time.monotonic())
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
                case ipc.Wake() if reason := self._engine.why_no_wake():
                    self._send(ipc.NeedsRestart(reason))
                case ipc.Wake():
                    self._engine.wake()
                    self._send(ipc.Woke())
                case None:
                    return
                case _:
                    command()

    def _when_done(self, future: Future[Any], then: Callable[[Future[Any]], None]) -> None:
        future.add_done_callback(lambda _: self._commands.put(partial(then, future)))

    def _load(self, command: ipc.Load, began_at: float, preparation: Future[Prepared]) -> None:
        if scratch.was_cleaned():
            self._send(ipc.NeedsRestart("its temporary folder has been cleaned"))
            return
        try:
            new = preparation.result()
        except WeightsError as error:
            self._turn_down(ipc.LoadRefused(ipc.Failure.of(error, "weights_invalid")))
            return
        try:
            if command.on_noise:
                self._try_swap(new)
            else:
                self._load_prepared(new, command, began_at)
        except SwapError as error:  # the supervisor hears nothing that this process says after it
            self._send(ipc.NeedsRestart(f"a swap in place went wrong: {error}"))
        finally:
            new.release()

    def _turn_down(self, why: ipc.Event) -> None:
        self._preparer.release_all_but(self._slots.values())
        self._send(why)

    def _try_swap(self, new: Prepared) -> None:
        trial = swap_proof.try_swap(self._engine, new.model, new.weights_id, self._ids)
        new.check_unchanged()
        self._send(trial)

    def _judge(self, trial: ipc.Trial, new: Prepared) -> None:
        if judged := swap_proof.judge(trial, self._engine, new.model, new.weights_id, self._ids):
            self._send(judged)
        self._batch.take_work()  # so that the proof's drafts don't count as a request's

    def _load_prepared(self, new: Prepared, command: ipc.Load, began_at: float) -> None:
        slot, proved = command.slot, command.proved
        obstacle = self._cannot_replace(new, proved) if slot is None else self._cannot_share(new)
        if obstacle:
            self._turn_down(obstacle)
            return
        self._send_outputs(self._settle())
        is_first = self._loaded is None
        try:
            paused = self._swap(new, slot)
            gap, held_back = self._check_witness(new, slot or 0)
        except WeightsError as error:
            if slot is None or isinstance(error, witness.NotFiniteError):
                raise  # which ends the process, since its memory may hold a mixture, or NaNs
            self._empty(slot, new, error)
            return
        if is_first:
            self._check_decoding(new.model)
        if command.trial:
            self._judge(command.trial, new)
        engine, seconds = self._engine, time.monotonic() - began_at
        limits = engine.max_sequences, engine.max_model_len, engine.max_adapters
        loaded = ipc.Loaded(new.weights_id, engine.dtype, seconds, gap, *limits, paused)
        loaded.quantization = engine.quantization or new.model.quantization
        loaded.swapped, loaded.checked = self._swapped, self._checked
        self._send(loaded)
        self._report(held_back)

    def _cannot_replace(self, new: Prepared, proved: str | None) -> ipc.Event | None:
        if (old := self._loaded) is None:
            return None
        if old.model.signature != new.model.signature:
            changed = old.model.signature_parts.items() ^ new.model.signature_parts.items()
            keys = ", ".join(sorted({key for key, _ in changed})) or "its config"
            remedy = "give each model a worker of its own"
            if keys == "dtype":
                remedy = "save or publish all weights in one dtype, or set the worker's `dtype`"
            return ipc.NeedsRestart(
                f"the new checkpoint differs in {keys}; to avoid such restarts, {remedy}"
            )
        stranded = any(self._batch.attempts_in(slot) for slot in self._slots if slot)
        if stranded or any(self._tokenizing.values()):
            return ipc.NeedsRestart("samples of other adapters are still running")
        same_base = old.base_id == new.base_id
        if reason := self._engine.why_no_swap(new.model, same_base=same_base):
            return ipc.NeedsRestart(reason)
        set_up = None if same_base else swap_proof.unproved(self._engine, new.model)
        return ipc.NeedsProof(set_up) if set_up and set_up.key != proved else None

    def _cannot_share(self, new: Prepared) -> ipc.CannotShare | None:
        assert self._loaded
        if self._loaded.base_id != new.base_id:  # a name on the Hub may have moved to a new commit
            return ipc.CannotShare("their base is not the one that is loaded")
        if self._loaded.model.signature != new.model.signature:  # image caches assume one processor
            return ipc.CannotShare("they prepare images with another processor")
        if self._loaded.model.vocabulary_id != new.model.vocabulary_id:
            return ipc.CannotShare("their tokenizer has another vocabulary")
        if not self._engine.can_share_with(new.model):
            return ipc.CannotShare("it was not started for such an adapter, as with a lower rank")
        return None

    def _swap(self, new: Prepared, slot: int | None) -> float:
        """Returns for how long the engine stood still."""
        began_at = time.monotonic()
        self._batch.name_weights(slot or 0, new.weights_id, new.version, new.step)
        if slot is None:
            same_base = self._loaded is not None and self._loaded.base_id == new.base_id
            self._swapped |= self._loaded is not None and not same_base
            try:
                self._engine.load(new.model, same_base=same_base)
            finally:
                new.check_unchanged()
            self._slots.clear()
        else:
            self._engine.load_slot(slot, new.model)
        self._loaded, self._slots[slot or 0] = new, new.model
        self._preparer.release_all_but(self._slots.values())
        return time.monotonic() - began_at

    def _empty(self, slot: int, unfit: Prepared, error: WeightsError) -> None:
        """Take an adapter out again, with all that it has drawn. The other slots run on."""
        for attempt_id in self._batch.attempts_in(slot):
            self._abort(attempt_id)
        self._send_outputs(self._settle())
        self._engine.load_slot(slot, replace(unfit.model, adapter=None))
        self._slots.pop(slot, None)
        failure = ipc.Failure.of(error, "weights_invalid")
        failure.fault = Fault.UNSURE  # a peer's engine may do better
        self._send(ipc.LoadRefused(failure, slot_lost=True))

    def _check_witness(self, loaded: Prepared, slot: int) -> tuple[float | None, list[ipc.Output]]:
        """The gap, and the slot's samples that finished meanwhile, which wait for the verdict."""
        if loaded.witness is None:
            return None, []
        gaps, held = [], list[ipc.Output]()
        unproven = self._batch.attempts_in(slot) | {ipc.PROBE_ID}

        def hold_or_report(outputs: list[ipc.Output]) -> None:
            held.extend(out for out in outputs if out.attempt_id in unproven)
            self._report([out for out in outputs if out.attempt_id not in unproven], unproven)

        far = not self._passed_far
        for probe in witness.probes(loaded.witness, loaded.model, self._engine, self._ids, far=far):
            if settled := self._settle():
                hold_or_report(settled)
            self._batch.add(ipc.PROBE_ID, None, {0: replace(probe.sequence, urgent=True)}, slot)
            while not (heard := [out for out in held if out.attempt_id == ipc.PROBE_ID]):
                hold_or_report(self._step())
            held.remove(heard[0])
            gaps.append(witness.judge(loaded.witness, probe, heard[0].logprobs, self._engine))
        self._passed_far |= loaded.witness.far is not None
        return max(gaps), held

    def _check_decoding(self, model: Model) -> None:
        if self._engine.checks_decoding and self._checked != model.signature:
            if check_decoding(self._engine, model, self._ids):
                self._checked = model.signature
            self._batch.take_work()  # so that the probe's drafts don't count as a request's

    def _add(self, command: ipc.Add) -> None:
        model, engine = self._slots[command.slot], self._engine
        images = PromptImages(engine, model, folder) if (folder := command.images_folder) else None

        def tokenize() -> Expansion:
            try:
                request = msgspec.json.decode(command.request, type=Request)
            except msgspec.DecodeError as error:  # the supervisor has read all but a long prompt
                raise RequestError(f"the prompt is not ids: {error}", "invalid_prompt") from None
            if request.keep_kv and not engine.can_keep_kv:
                raise RequestError(f"the {engine.name} engine has no `keep_kv`", "unsupported")
            drawn = command.drawn if command.drawn and engine.can_resume(request) else {}
            context = engine.max_model_len
            return expand(request, command.seeds, drawn, model, context, self._ids, images)

        def start(future: Future[Expansion]) -> None:
            if command.attempt_id in self._tokenizing:  # else it was aborted meanwhile
                del self._tokenizing[command.attempt_id]
                self._start(command.attempt_id, command.slot, future.result)

        if len(command.request) <= _INLINE_BYTES and not images:
            self._start(command.attempt_id, command.slot, tokenize)
        else:
            self._tokenizing[command.attempt_id] = command.slot
            self._when_done(self._tokenizers.submit(tokenize), start)

    def _start(self, attempt_id: int, slot: int, tokenized: Callable[[], Expansion]) -> None:
        try:
            work = tokenized()
            resumable = self._batch.add(attempt_id, work.request, work.sequences, slot)
        except Exception as error:
            if scratch.was_cleaned():  # no fault of the request's
                raise
            if is_out_of_memory(error):  # nor is this: a new process tries it, beside fewer others
                raise MemoryError("the worker ran out of memory as it read a request") from error
            self._batch.abort(attempt_id)
            self._send(ipc.Rejected(attempt_id, ipc.Failure.of(error, "engine_error")))
        else:
            self._send(ipc.Accepted(attempt_id, work.prompts, work.skipped, resumable))

    def _abort(self, attempt_id: int) -> None:
        self._tokenizing.pop(attempt_id, None)
        self._batch.abort(attempt_id)

    def _step(self) -> list[ipc.Output]:
        return self._reject_failed(*self._batch.step())

    def _settle(self) -> list[ipc.Output]:
        return self._reject_failed(*self._batch.settle())

    def _reject_failed(
        self, outputs: list[ipc.Output], errors: dict[int, RolloutError]
    ) -> list[ipc.Output]:
        for attempt_id, error in errors.items():
            if attempt_id == ipc.PROBE_ID:
                raise error
            self._send(ipc.Rejected(attempt_id, ipc.Failure.of(error, "engine_error")))
        return outputs

    def _report(self, outputs: list[ipc.Output], held_back: Collection[int] = ()) -> None:
        now, work = time.monotonic(), None
        if now - self._tokens_sent_at > self._tokens_every_s:
            self._tokens_sent_at = now
            outputs += self._batch.unfinished(but=held_back)
        if not self._batch or now - self._work_sent_at > _WORK_EVERY_S:
            self._work_sent_at, work = now, self._batch.take_work()
        self._send_outputs(outputs, work)

    def _send_outputs(self, outputs: list[ipc.Output], work: ipc.Work | None = None) -> None:
        for start in range(0, len(outputs) or bool(work), _OUTPUTS_IN_A_MESSAGE):
            assert self._loaded
            chunk = outputs[start : start + _OUTPUTS_IN_A_MESSAGE]
            self._send(ipc.Stepped(chunk, None if start else work), self._loaded.model)
