"""Keeps one engine process going: starts it, knows what it holds, and replaces it."""

import logging
import queue
from collections.abc import Callable, Iterator
from typing import Literal

from rollout_spool.errors import describe
from rollout_spool.weights import Weights
from rollout_worker import ipc as m
from rollout_worker.supervisor.engine_handle import EngineHandle, EngineLauncher

log = logging.getLogger(__name__)

_DUMP_S = 0.5
_LONGEST_BACK_OFF_S = 60.0

Phase = Literal["down", "starting", "loading", "ready", "dozing", "asleep", "waking"]


class EngineManager:
    def __init__(
        self, launcher: EngineLauncher, clock: Callable[[], float], wake: Callable[[], None]
    ) -> None:
        self._settings = launcher.settings
        self._clock = clock
        self._wake = wake
        self._launcher = launcher
        self._events: queue.SimpleQueue[tuple[EngineHandle, m.Event]] = queue.SimpleQueue()
        self._process: EngineHandle | None = None
        self._start_at = self._heard_at = clock()
        self._dumped_at: float | None = None
        self._deaths_in_a_row = 0
        self.convention = self._settings.logprobs
        self.starts = 0
        self.phase: Phase = "down"
        self.info: m.Ready | None = None  # of the latest engine that started
        self.loading: Weights | None = None
        self.weights: Weights | None = None
        self.loaded: m.Loaded | None = None
        self.tainted = False  # its memory may hold NaNs, which other weights must not meet

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def send(self, command: m.Command) -> None:
        if self._process:
            self._process.send(command)

    def load(self, weights: Weights) -> None:
        if self.tainted:
            self._restart("the last weights gave logprobs that were not finite")
            return
        log.info("loading %s (%s)", weights.location, weights.weights_id)
        self.phase, self.loading, self._heard_at = "loading", weights, self._clock()
        self.send(m.Load(weights))

    def sleep(self) -> None:
        self.phase, self._heard_at = "dozing", self._clock()
        self.send(m.Sleep())

    def wake(self) -> None:
        self.phase, self._heard_at = "waking" if self._process else "down", self._clock()
        self.send(m.Wake())

    def dump_stacks(self) -> None:
        if self._process and self.phase != "starting":  # by now it has a handler
            self._process.dump_stacks()

    def served(self) -> None:
        self._deaths_in_a_row = 0

    def events(self, *, working: bool) -> Iterator[m.Event]:
        """What has happened. While the caller handles an event, `phase` is still as it was."""
        if self.phase == "down" and self._clock() >= self._start_at:
            yield from self._start()
        for _ in range(self._events.qsize()):
            process, event = self._events.get()
            if process is self._process:
                if self.phase != "loading" or not isinstance(event, m.Stepped):
                    self._heard_at, self._dumped_at = self._clock(), None
                yield event
                self._note(event)
        if self.phase == "asleep" or (self.phase == "ready" and not working):
            self._heard_at = self._clock()
        elif self._process and (stalled := self._stalled()):
            yield stalled
            self._note(stalled)

    def stop(self, patience_s: float = 0.0) -> None:
        if self._process:
            self._process.stop(patience_s)
        self.phase, self.tainted = "down", False
        self._process = self.loading = self.weights = self.loaded = self._dumped_at = None

    def _start(self) -> Iterator[m.Event]:
        self.phase, self._heard_at = "starting", self._clock()
        self.starts += 1
        log.info("starting the engine with %s", self._launcher.python)
        try:
            self._process = EngineHandle(self._launcher, self._emit)
        except OSError as error:
            died = m.Died(m.Failure("engine_error", describe(error), None))
            yield died
            self._note(died)

    def _emit(self, process: EngineHandle, event: m.Event) -> None:
        self._events.put((process, event))
        if not isinstance(event, m.Accepted):  # that can wait for the samples, or the next poll
            self._wake()

    def _note(self, event: m.Event) -> None:
        match event:
            case m.Ready():
                log.info("the engine is %s %s, since %s", event.engine, event.version, event.reason)
                self.phase, self.info = "ready", event
            case m.Loaded():
                log.info("loaded in %.2f s", event.seconds)
                self.phase, self.weights, self.loaded = "ready", self.loading, event
                self.loading = None
            case m.LoadRefused():
                self.phase, self.loading = "ready", None
            case m.Slept():
                if not event.in_place:
                    log.info("ending the engine to free its memory, as it cannot sleep in place")
                    self.stop(patience_s=2)
                self.phase = "asleep"
            case m.Woke():
                self.phase = "ready"
            case m.NeedsRestart():
                self._restart(event.reason)
            case m.Died():
                log.error("%s", event.failure.message)
                self.stop()
                pause = min(0.25 * (2 ** min(self._deaths_in_a_row, 10) - 1), _LONGEST_BACK_OFF_S)
                self._start_at = self._clock() + pause
                self._deaths_in_a_row += 1
        if self.phase == "down":
            self._wake()

    def _restart(self, reason: str) -> None:
        log.info("restarting the engine, since %s", reason)
        self.stop(patience_s=2)
        self._wake()

    def _stalled(self) -> m.Died | None:
        setting = "stall_s" if self.phase == "ready" else "load_timeout_s"
        limit = getattr(self._settings, setting)
        message = f"the engine made no progress for {limit:g} s ({setting})"
        if self._clock() - self._heard_at <= limit:
            return None
        if self._dumped_at is None:
            log.error("%s; its stacks follow", message)
            assert self._process
            self._process.dump_stacks()
            self._dumped_at = self._clock()
        if self._clock() - self._dumped_at < _DUMP_S:
            return None
        assert self._process
        return m.Died(m.Failure("engine_crashed", message, self._process.output_tail()))
