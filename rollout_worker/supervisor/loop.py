"""The worker's main loop: claim requests, see them through the engine, write their records."""

import logging
import math
import os
import queue
import socket
import threading
import time
from contextlib import suppress

import msgspec

from rollout_spool import __version__, claims
from rollout_spool.errors import RolloutError, WorkerError, describe
from rollout_spool.heartbeat import Heartbeat, State, WorkerStatus, pid_space
from rollout_spool.launch.settings import WorkerSettings
from rollout_spool.layout import Spool
from rollout_spool.result import Provenance
from rollout_spool.roster import Roster
from rollout_spool.watch import PollBackoff, on_arrival
from rollout_spool.weights import Weights
from rollout_worker import provenance
from rollout_worker.supervisor.clock import AwakeClock, Rate
from rollout_worker.supervisor.dispatcher import Dispatcher
from rollout_worker.supervisor.engine_handle import EngineLauncher
from rollout_worker.supervisor.engine_manager import EngineManager
from rollout_worker.supervisor.intake import Intake, deadline_error
from rollout_worker.supervisor.recovery import ClaimRecovery
from rollout_worker.supervisor.result_writer import ResultWriter
from rollout_worker.supervisor.sleep_control import SleepControl
from rollout_worker.supervisor.weight_watcher import WeightWatcher

log = logging.getLogger(__name__)

_AUDIT_EVERY_S = 0.25
_LONGEST_SLEEP_S = 0.5
_CLAIMS_IN_A_TURN = 64


class Supervisor:
    def __init__(self, spool: Spool, settings: WorkerSettings, worker_id: str) -> None:
        self._spool = spool
        self._settings = settings
        self._worker_id = worker_id
        self._clock = clock = AwakeClock(longest_gap_s=2 * _LONGEST_SLEEP_S)
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()  # safe in a signal handler
        host = socket.gethostname()
        self._heartbeat = Heartbeat(
            spool,
            WorkerStatus(
                worker_id=worker_id,
                host=host,
                pid=os.getpid(),
                pid_space=pid_space(),
                version=__version__,
                lease_s=settings.lease_s,
            ),
            stuck_s=max(settings.stall_s, settings.lease_s),
        )
        self._recovery = ClaimRecovery(spool, worker_id, Roster(spool))
        self._outbox = ResultWriter(spool, clock)
        self._intake = Intake(spool, worker_id, self._outbox, clock)
        self.engine = EngineManager(
            EngineLauncher(settings), clock, lambda: self._wakeups.put(False)
        )
        source = Provenance(worker_id=worker_id, host=host, version=__version__)
        self._work = Dispatcher(
            self.engine, self._outbox, source, self._recovery.peer_may_load, clock
        )
        self._weight_watcher = WeightWatcher(spool.root, self.engine, self._work, clock)
        self._sleep_control = SleepControl(spool, worker_id, self.engine, clock)
        self._stop_at = math.inf  # by time.monotonic
        self._stop_cause: str | None = None
        self._backoff = PollBackoff(settings.poll_s)
        self._busy_at = self._scanned_at = self._audited_at = 0.0
        self._maybe_strays = False
        self._token_rate = Rate(window_s=30)
        self._public_settings = provenance.public_settings(settings)
        self._last_complaint = ""

    def stop(self, cause: str, within_s: float) -> None:
        """Take no more work, and hand back what is unfinished in `within_s`. From any thread."""
        self._stop_cause = self._stop_cause or cause
        self._stop_at = min(self._stop_at, time.monotonic() + within_s)
        self._wakeups.put(False)

    def run(self) -> None:
        self._heartbeat.start()
        stopping = threading.Event()
        threading.Thread(target=self._recovery.run, args=(stopping,), daemon=True).start()
        last: dict[str, str | None] = {}
        try:
            (self._spool.claimed / self._worker_id).make()
            on_arrival(self._spool.requests, lambda _: self._wakeups.put(True))
            while self._turn():
                pass
            log.info("stopping: %s", self._stop_cause)
            last = {"state": "stopped", "cause": self._stop_cause}
        except BaseException as error:
            last = {"state": "failed", "cause": describe(error)}
            raise
        finally:
            stopping.set()
            self._work.jobs.clear()
            with suppress(OSError):  # then the other workers will requeue them
                for place in claims.held_by(self._spool, self._worker_id):
                    log.info("handing back request %r", place.request_id)
                    claims.hand_back(self._spool, place)
                (self._spool.claimed / self._worker_id).remove_if_empty()
                self._spool.sleep.remove(self._worker_id)
            self.engine.stop(patience_s=1 if self.engine.phase == "ready" else 0)
            self._heartbeat.stop(msgspec.structs.replace(self._status(), exited=True, **last))

    def _turn(self) -> bool:
        """Do all that can be done now. Returns False when it is time to exit."""
        arrived = self._sleep()
        loads = self._work.loads
        self._work.listen()
        if self._work.loads != loads:
            self._intake.backlog.begin_turn(self._clock())
        if (failure := self._work.start_failure) and self.engine.info is None:
            raise WorkerError(f"the engine failed to start: {failure.message}", "worker_failed")
        self._outbox.flush()
        try:
            self._sleep_control.look(busy=bool(self._work.jobs))
            self._take_requests(arrived)
            self._tend_jobs()
            self._work.dispatch()
            self._weight_watcher.look()
            self._outbox.flush()
            self._audit_claims()
            self._exit_if_idle()
        except OSError as error:
            self._maybe_strays = True
            if str(error) != self._last_complaint:
                self._last_complaint = str(error)
                log.error("trouble with the spool; carrying on: %s", error)
        self._heartbeat.report(self._status())
        if self._stop_cause is None:
            return True
        return time.monotonic() < self._stop_at and bool(self._work.jobs or self._outbox.places)

    def _sleep(self) -> bool:
        """Wait until there may be something to do. Returns whether a file has arrived."""
        delay = min(self._backoff.delay(self._clock()), _LONGEST_SLEEP_S)
        arrived = False
        with suppress(queue.Empty):
            arrived = self._wakeups.get(timeout=delay)
            while True:
                arrived |= self._wakeups.get_nowait()
        return arrived

    def _take_requests(self, arrived: bool) -> None:
        work, now = self._work, self._clock()
        unfit = self.engine.info is None or work.start_failure or work.benched
        if unfit or self._stop_cause or self._sleep_control.wanted or self._outbox.is_stuck:
            return
        width = (self.engine.loaded and self.engine.loaded.max_sequences) or 0
        room = (self._settings.max_sequences or max(512, 2 * width)) - sum(
            job.sequences_left for job in work.jobs
        )
        if arrived:
            self._backoff.heard_event(now)
        interval = self._backoff.delay(now) / 2 if room > 0 else 1.0
        if (arrived and room > 0) or self._intake.has_unread or now - self._scanned_at >= interval:
            self._scanned_at = now
            self._intake.scan()
            if self._intake.has_unread:
                self._wakeups.put(False)
        located = [job for job in work.jobs if job.weights]
        loaded = self.engine.weights.location if self.engine.weights else None
        location, busy = located[-1].line if located else loaded, bool(located)
        batches = {job.request.part.batch for job in work.jobs if job.request.part}
        for _ in range(_CLAIMS_IN_A_TURN):
            backlog = self._intake.backlog
            if room <= 0 or not (
                entry := backlog.pick(location, busy=busy, held_batches=batches, now=now)
            ):
                return
            if job := self._intake.claim(entry):
                log.info("claimed request %r", job.place.request_id)
                work.jobs.append(job)
                self._backoff.active_at = now
                location, busy, room = job.line, True, room - job.sequences_left
                if job.request.part:
                    batches.add(job.request.part.batch)
        self._wakeups.put(False)

    def _tend_jobs(self) -> None:
        now, just_seen = self._clock(), dict[str, Weights]()
        for job in list(self._work.jobs):
            if self._stop_cause and job.run is None:
                self._work.drop(job)
            elif time.monotonic() > job.expires_at:
                self._work.fail(job, deadline_error(job.place.request_id, job.request))
            elif job.weights is None:
                try:
                    self._intake.find_weights(job, self.engine.weights, just_seen)
                except RolloutError as error:
                    self._work.fail(job, error)
        answered = self._outbox.served + self._outbox.errors
        status = self._heartbeat.status
        if answered != status.served + status.errors:
            self._backoff.active_at = now

    def _audit_claims(self) -> None:
        """Make our claims on disk and our jobs agree."""
        if self._clock() - self._audited_at < _AUDIT_EVERY_S:
            return
        if not (
            self._work.jobs or self._maybe_strays or self._audited_at < self._backoff.active_at
        ):
            return
        self._audited_at = self._clock()
        on_disk = set(claims.held_by(self._spool, self._worker_id))
        self._maybe_strays = bool(self._work.jobs)
        for job in list(self._work.jobs):
            if job.place not in on_disk:
                log.info("request %r was cancelled or taken over", job.place.request_id)
                self._work.drop(job)
        for place in on_disk - {job.place for job in self._work.jobs} - set(self._outbox.places):
            log.info("handing back request %r", place.request_id)
            claims.hand_back(self._spool, place)

    def _exit_if_idle(self) -> None:
        limit, now = self._settings.idle_exit_s, self._clock()
        if (
            self._work.jobs
            or self._outbox.places
            or self._sleep_control.wanted
            or not self.engine.info
        ):
            self._busy_at = now
        elif limit and now - max(self._busy_at, self._backoff.active_at) > limit:
            self._intake.scan(force=True)
            if self._intake.is_empty or self._work.start_failure:
                self.stop(f"idle for {limit:g} s", 0)

    def _status(self) -> WorkerStatus:
        engine, work = self.engine, self._work
        state: State
        if self._stop_cause:
            state = "draining"
        elif work.start_failure:
            state = "failed"
        elif engine.phase in ("asleep", "waking"):
            state = "sleeping"
        elif engine.phase in ("ready", "dozing"):
            state = "busy" if work.jobs else "idle"
        else:
            state = "loading" if engine.phase == "loading" else "starting"
        return msgspec.structs.replace(
            self._heartbeat.status,
            state=state,
            cause=self._stop_cause or (work.start_failure and work.start_failure.message),
            engine=engine.info and engine.info.engine,
            engine_reason=engine.info and engine.info.reason,
            engine_pid=engine.pid,
            unsupported=engine.info.unsupported if engine.info else {},
            weights_dir=engine.weights and engine.weights.location,
            weights_id=engine.loaded and engine.loaded.weights_id,
            unloadable=tuple(work.unloadable),
            requests_held=len(work.jobs),
            sequences_left=sum(job.sequences_left for job in work.jobs),
            steps=work.steps,
            tokens=work.tokens,
            served=self._outbox.served,
            errors=self._outbox.errors,
            loads=work.loads,
            engine_restarts=max(0, engine.starts - 1),
            tokens_per_s=self._token_rate(work.tokens, time.monotonic()),
            recent_errors=tuple(self._outbox.recent_errors),
            provenance={
                "settings": self._public_settings,
                **(engine.info.stack if engine.info else {}),
            },
        )
