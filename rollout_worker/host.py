"""The engine process: obeys the supervisor's commands, and steps the engine between them."""

import faulthandler
import itertools
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import BinaryIO

import msgspec

from rollout_spool import weights
from rollout_spool.errors import RequestError, SetupError, WeightsError, describe
from rollout_spool.request import Request
from rollout_spool.settings import WorkerSettings
from rollout_spool.weights import Weights
from rollout_worker import messages as m
from rollout_worker import provenance
from rollout_worker.engines import create_engine, hub
from rollout_worker.engines.base import Engine, Model, Sequence

_HEALTH_EVERY_S = 2.0
_REPORT_EVERY_S = 0.1
_OUTPUTS_IN_A_MESSAGE = 64  # so that decoding one never holds up the supervisor's heartbeat


class Sender:
    """Turns samples into text and writes to the pipe, off the engine's loop."""

    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe = pipe
        self._queue: queue.Queue[tuple[m.Event, Model | None]] = queue.Queue()
        threading.Thread(target=self._run, name="sender", daemon=True).start()

    def send(self, event: m.Event, model: Model | None = None) -> None:
        self._queue.put((event, model))

    def flush(self) -> None:
        self._queue.join()

    def _run(self) -> None:
        try:
            while True:
                event, model = self._queue.get()
                if model and isinstance(event, m.Stepped):
                    for output in event.outputs:
                        output.text = model.decode(output.token_ids)
                m.send(self._pipe, event)
                self._queue.task_done()
        except BaseException:
            traceback.print_exc()
            os._exit(1)


class Host:
    def __init__(self, engine: Engine, send: Callable[..., None]) -> None:
        self._engine = engine
        self._send = send
        self._model: Model | None = None
        self._ids = itertools.count()
        self._running: dict[int, tuple[int, int]] = {}  # sequence id -> run, index
        self._steps = 0
        self._reported_at = 0.0

    def serve(self, commands: "queue.SimpleQueue[m.Command | None]") -> None:
        while True:
            if self._running and commands.empty():
                self._step()
                continue
            try:
                command = commands.get(timeout=_HEALTH_EVERY_S)
            except queue.Empty:
                self._engine.health()
                continue
            match command:
                case m.Load():
                    self._load(command.weights)
                case m.Add():
                    self._add(command)
                case m.Abort():
                    self._abort(command.run)
                case None:
                    return

    def _load(self, wanted: Weights) -> None:
        began = time.monotonic()
        try:
            folder, weights_id = wanted.location, wanted.weights_id
            if wanted.on_hub:
                folder, weights_id = hub.fetch(folder, self._engine.settings.trust_remote_code)
            try:
                model = self._engine.inspect(folder)
            finally:
                _check_unchanged(wanted)
        except Exception as error:
            if not isinstance(error, WeightsError):
                error, cause = WeightsError(f"{wanted.location}: {describe(error)}"), error
                error.__cause__ = cause
            self._send(m.LoadRefused(m.Failure.of(error, "weights_invalid")))
            return
        if self._model and self._model.signature != model.signature:
            self._send(m.NeedsRestart("the new checkpoint has another config"))
        elif self._model and not self._engine.swaps_in_place:
            self._send(m.NeedsRestart("the engine cannot swap this model in place"))
        else:
            try:  # any error from here on ends the process, which may hold a mixture
                self._engine.load(model)
            finally:
                _check_unchanged(wanted)
            self._model = model
            self._send(m.Loaded(weights_id, self._engine.dtype, time.monotonic() - began))

    def _add(self, command: m.Add) -> None:
        request = command.request
        try:
            prompts = self._encode(request)
            assert self._model
            sequences = []
            for index, seed in enumerate(command.seeds):
                prompt = prompts[index // request.n_samples_per_prompt]
                room = min(request.max_tokens, self._engine.max_model_len - len(prompt))
                sequence = Sequence(
                    next(self._ids), prompt, room, self._model.eos_ids, seed, request
                )
                self._running[sequence.id] = command.run, index
                sequences.append(sequence)
            self._engine.add(sequences)
        except Exception as error:
            self._abort(command.run)
            self._send(m.Rejected(command.run, m.Failure.of(error, "engine_error")))
        else:
            self._send(m.Accepted(command.run, prompts))

    def _encode(self, request: Request) -> list[list[int]]:
        assert self._model
        limit, vocabulary = self._engine.max_model_len, self._model.vocab_size
        prompts = []
        for index, prompt in enumerate(request.prompts, request.first_prompt):
            try:
                ids = self._model.encode(prompt)
            except Exception as error:
                raise RequestError(f"cannot tokenize prompt {index}: {describe(error)}") from error
            if not ids:
                raise RequestError(f"prompt {index} has no tokens")
            if len(ids) >= limit:
                raise RequestError(
                    f"prompt {index} has {len(ids)} tokens, and the context of {limit} must hold "
                    "it and at least one more",
                    "prompt_too_long",
                )
            if max(ids) >= vocabulary:
                raise RequestError(
                    f"prompt {index} has the token id {max(ids)}, outside the vocabulary of "
                    f"{vocabulary}"
                )
            prompts.append(ids)
        return prompts

    def _abort(self, run: int) -> None:
        if ids := [key for key, (owner, _) in self._running.items() if owner == run]:
            self._engine.abort(ids)
            for key in ids:
                del self._running[key]

    def _step(self) -> None:
        outputs = [
            m.Output(*self._running.pop(s.id), s.token_ids, s.logprobs, s.finish_reason)
            for s in self._engine.step()
        ]
        self._steps += 1
        now = time.monotonic()
        if outputs or now - self._reported_at > _REPORT_EVERY_S:
            for start in range(0, len(outputs) or 1, _OUTPUTS_IN_A_MESSAGE):
                chunk = outputs[start : start + _OUTPUTS_IN_A_MESSAGE]
                self._send(m.Stepped(self._steps, chunk), self._model)
                self._steps = 0
            self._reported_at = now


def _check_unchanged(wanted: Weights) -> None:
    try:
        found = weights.identify(wanted.location).weights_id
    except WeightsError as error:
        found = f"no whole checkpoint ({error.message})"
    if found != wanted.weights_id:
        raise weights.changed_error(wanted.location, wanted.weights_id, found)


def _read_commands(pipe: BinaryIO, commands: "queue.SimpleQueue[m.Command | None]") -> None:
    try:
        for command in m.receive(pipe, m.Command):
            commands.put(command)
    finally:
        commands.put(None)


def main(command_fd: int, event_fd: int, code_digest: str) -> None:
    # A scheduler signals every process of a job. When to stop is the supervisor's decision.
    for signum in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signum, lambda *_: None)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    for fd in (command_fd, event_fd):
        os.set_inheritable(fd, False)
    sender = Sender(os.fdopen(event_fd, "wb"))
    commands: queue.SimpleQueue[m.Command | None] = queue.SimpleQueue()
    try:
        if m.code_digest() != code_digest:
            raise SetupError("rollout-spool changed on disk under this worker; restart the worker")
        pipe = os.fdopen(command_fd, "rb")
        settings = msgspec.json.decode(pipe.readline(), type=WorkerSettings)
        threading.Thread(target=_read_commands, args=(pipe, commands), daemon=True).start()
        engine, reason = create_engine(settings)
        sender.send(m.Ready(engine.name, engine.version, reason, provenance.engine_stack()))
        Host(engine, sender.send).serve(commands)
        engine.close()
    except BaseException as error:
        traceback.print_exc()
        sender.send(m.Died(m.Failure.of(error, "engine_error")))
        sender.flush()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
