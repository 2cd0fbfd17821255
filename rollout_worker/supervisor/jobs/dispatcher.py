"""Owns the jobs, and sees them through the engine. `triage.py` decides what a failure means."""

import itertools
import logging
import math
from collections.abc import Callable

import msgspec

from rollout_spool.checkpoints import weights
from rollout_spool.checkpoints.history import History
from rollout_spool.checkpoints.weights import Weights
from rollout_spool.errors import EngineError, RolloutError
from rollout_spool.records.result import Provenance
from rollout_worker import ipc
from rollout_worker.faults import Fault
from rollout_worker.supervisor.engine.manager import (
    EngineEvent,
    EngineManager,
    Phase,
    WeightsLoaded,
)
from rollout_worker.supervisor.jobs import scheduler
from rollout_worker.supervisor.jobs.answer import result_of
from rollout_worker.supervisor.jobs.job import Job, JobState
from rollout_worker.supervisor.jobs.load_backoff import LoadBackoff
from rollout_worker.supervisor.jobs.result_writer import ResultWriter
from rollout_worker.supervisor.jobs.timing import Histograms

log = logging.getLogger(__name__)

# A request whose workers keep being lost before it makes progress first runs alone, so that no
# other shares the blame, and in the end fails.
LOSSES_BEFORE_RUNNING_ALONE = 3
LOSSES_ALONE_ALLOWED = 5
WIDEN_AFTER_S = 30.0
DRAWING_PER_SWAP = 2.0  # after a swap in flight, the engine draws for this many times as long


class Dispatcher:
    """Touches no file itself: all that it has to say goes through the result writer."""

    def __init__(
        self,
        engine: EngineManager,
        results: ResultWriter,
        backoff: LoadBackoff,
        source: Provenance,
        clock: Callable[[], float],
    ) -> None:
        self._engine, self._results, self._backoff = engine, results, backoff
        self._source, self._clock = source, clock
        self.attempt_ids = itertools.count()
        self.in_engine: dict[int, Job] = {}  # by attempt id
        self.held: set[Job] = set()  # ready, but the engine has failed on them and is being checked
        self.load_at = self._swap_at = 0.0  # no load, and no swap in flight, starts before these
        self._suspects: set[Job] = set()
        self.jobs: list[Job] = []  # in the order they were claimed
        self.histograms = Histograms()

    @property
    def working(self) -> bool:
        return bool(self.in_engine)

    @property
    def has_suspect(self) -> bool:
        """It holds a request that may take down its host, so it should claim no other."""
        return bool(self._suspects)

    def add(self, job: Job) -> None:
        self.jobs.append(job)
        self._enter(job, JobState.FINDING_WEIGHTS)
        if job.saved.losses_alone >= LOSSES_ALONE_ALLOWED:
            message = (
                f"{job.saved.losses_without_progress} workers in a row were lost while they held "
                f"this request, the last {job.saved.losses_alone} with no other running, and it "
                "made no progress; it may be taking down their hosts"
            )
            self.fail(job, EngineError(message, "engine_crashed"))
        elif job.saved.losses_without_progress >= LOSSES_BEFORE_RUNNING_ALONE or (
            job.saved.failed_on and job.saved.met_crash  # it is here for a second opinion
        ):
            job.placement.max_batch = 1
            self._suspects.add(job)

    def set_weights(self, job: Job, found: Weights, named: Weights | None = None) -> None:
        """Give a job the weights that it names or, for a follower, the newest of their run."""
        job.weights = found
        if named:
            job.placement.named_version = named.version
        if job.state is JobState.FINDING_WEIGHTS:
            self._enter(job, JobState.READY)

    def roll_back(self, job: Job, history: History) -> None:
        """Take a follower off weights that its run has abandoned, and drop what they drew."""
        job.placement.named_version = None  # a running batch may be on such weights, so join none
        if job.state is JobState.RUNNING:
            self._take_out(job)
        if not job.in_engine:  # else it is on its way to another worker, which will do this
            job.drawing.discard_abandoned(history)

    def fail(self, job: Job, error: RolloutError) -> None:
        self.drop(job)
        self._results.fail(job.file, job.digest, error)

    def drop(self, job: Job) -> None:
        """Forget a job, and leave its claim as it is."""
        self.jobs.remove(job)
        self._suspects.discard(job)
        self.held.discard(job)
        if job.in_engine:
            del self.in_engine[job.attempt.id]
            if job.sequences_left:
                self._engine.send(ipc.Abort(job.attempt.id))

    def hand_back(self, job: Job, *, to: str | None = None) -> None:
        """Give a job to the queue, or to one worker, with every token that the engine has drawn."""
        job.placement.next_worker = to
        if job.state is JobState.RUNNING:
            self._enter(job, JobState.STOPPING)
            self._engine.send(ipc.Stop(job.attempt.id))
        elif job.state is not JobState.STOPPING:
            self._release(job)

    def abandon(self) -> None:
        """Hand back every job with the tokens that have arrived, without waiting for the engine."""
        for job in list(self.jobs):
            job.placement.next_worker = None
            self._release(job)

    def save_progress(self, older_than_s: float) -> None:
        now = self._clock()
        for job in self.jobs:
            if job.drawing.unsaved and now - job.saved_at >= older_than_s:
                job.saved_at = now
                self._tally(job)
                job.placement.movable = self._results.save(job)
                if job.placement.movable and job in self._suspects:
                    self._suspects.remove(job)
                    job.placement.max_batch = math.inf

    def dispatch(self, *, may_load: bool) -> None:
        engine = self._engine
        if engine.phase is not Phase.READY:
            return
        if any(job.state is JobState.READY for job in self.jobs):
            self._widen_batch()
        may_swap = self._clock() >= self._swap_at
        plan = scheduler.plan(self.jobs, engine.slots, may_swap=may_swap, held=self.held)
        for job in plan.overtaken:
            job.placement.was_overtaken = True
        for job, slot in plan.start.items():
            self._start(job, slot)
        for job in self.in_engine.values():
            engine.slots.touch(job.attempt.slot)
        if (wanting := plan.load_for) and may_load and self._clock() >= self.load_at:
            assert wanting.weights
            if wanting in self._suspects:
                self._results.mark(wanting, "alone")
            engine.load(wanting.weights, plan.load_into)

    def handle(self, event: EngineEvent) -> None:
        match event:
            case WeightsLoaded():
                self._loaded(event)
            case ipc.Accepted() if job := self.in_engine.get(event.attempt_id):
                job.drawing.accept(event)
                job.attempt.resumable = event.resumable
                self._answer_if_done(job)
            case ipc.Stopped() if job := self.in_engine.get(event.attempt_id):
                self._release(job)
            case ipc.NeedsRestart():
                for job in self.interrupt():
                    job.placement.lost_to_a_restart = True

    def take(self, job: Job, output: ipc.Output) -> None:
        """Raises `EngineError`, and keeps nothing, if the output is not sound."""
        job.drawing.take(output)
        job.attempt.advanced = True
        self._answer_if_done(job)

    def hold(self, job: Job) -> bool:
        """Take a job out of the engine until `retry`. False means that it was leaving anyway."""
        if self._take_out(job):
            self.held.add(job)
        return job in self.held

    def retry(self, job: Job) -> None:
        self.held.discard(job)

    def discard_samples(self, job: Job) -> None:
        job.drawing.discard_all()
        job.writer.start_afresh()

    def interrupt(self, slot: int | None = None) -> list[Job]:
        """The engine is gone, or one slot. Returns the jobs that ran there and are still ours."""
        running = [job for job in self.in_engine.values() if slot in (None, job.attempt.slot)]
        return [job for job in running if self._take_out(job)]

    def narrow(self, jobs: list[Job], to: int) -> None:
        """Run these jobs in batches of this size at most. Those that drew nothing go first."""
        self.jobs.sort(key=lambda job: job.attempt.advanced)
        for job in jobs:
            job.placement.max_batch = to

    def find_weights_again(self, job: Job) -> None:
        job.weights = None
        self._enter(job, JobState.FINDING_WEIGHTS)

    def jobs_for(self, wanted: Weights, slot: int | None = None) -> list[Job]:
        """The jobs that wait for these weights, or that would move to them in this slot."""
        return [
            job
            for job in self.jobs
            if job.can_use(wanted) and (not job.in_engine or slot in (None, job.attempt.slot))
        ]

    def peer_may_serve(self, job: Job) -> bool:
        names = {job.weights_key, job.weights.weights_id if job.weights else job.weights_key}
        return self._backoff.peers.peer_may_load(names)

    def weights_failed(self, jobs: list[Job], failure: ipc.Failure) -> None:
        """These jobs' weights cannot be found or loaded, and trying again here will not help."""
        if failure.fault is Fault.WORKER:
            self.own_trouble(jobs, failure)
            return
        for job in jobs:
            weights_id = job.weights.weights_id if job.weights else None
            if failure.fault is not Fault.WEIGHTS and self._backoff.leave_to_peers(
                job.weights_key, weights_id
            ):
                log.warning(
                    "leaving a request to other workers: %s", failure.message, extra=job.tag
                )
                self.hand_back(job)
            else:
                self.fail(job, failure.error())

    def own_trouble(self, jobs: list[Job], failure: ipc.Failure) -> None:
        log.error("trouble of this worker's own: %s", failure.message)
        self._backoff.own_trouble({job.weights_key for job in jobs}, failure.message)
        for job in jobs:
            self.hand_back(job)

    def _loaded(self, event: WeightsLoaded) -> None:
        for job in self.in_engine.values():
            self._tally(job)
            job.stopwatch.stood_still(event.paused_seconds)
            self._swap_at = self._clock() + DRAWING_PER_SWAP * event.paused_seconds
        for job in self.jobs_for(event.weights, event.slot):
            job.reloaded, job.placement.was_overtaken = True, False
            self._backoff.loaded(job.weights_key)

    def _widen_batch(self) -> None:
        """Undo the limit that a crash set, step by step, while the engine runs well."""
        now, running = self._clock(), self.in_engine.values()
        if running and all(
            job.attempt.advanced and now - job.since >= WIDEN_AFTER_S for job in running
        ):
            for job in self.jobs:
                if job not in self._suspects:
                    job.placement.max_batch *= 2

    def _enter(self, job: Job, state: JobState) -> None:
        self._tally(job)
        job.state, job.since = state, self._clock()

    def _tally(self, job: Job) -> None:
        job.stopwatch.tally(job.activity, self._engine.downtime.read(), self._engine.restart_cause)

    def _start(self, job: Job, slot: int) -> None:
        assert job.weights
        loaded = self._engine.slots.held[slot].loaded
        stamp, found = job.request.weights_id, loaded.weights_id
        if job.weights.on_hub and stamp not in (None, found):  # known only once they are loaded
            self.fail(job, weights.changed_error(job.location, stamp, found))
            return
        if job in self._suspects:
            self._results.mark(job, "alone")
        attempt_id, settings = next(self.attempt_ids), self._engine.settings
        self._engine.send(job.begin(attempt_id, slot, loaded, settings, self._clock()))
        self._enter(job, JobState.RUNNING)
        self.in_engine[job.attempt.id] = job

    def _release(self, job: Job) -> None:
        self._tally(job)
        saved = self._results.save(job)
        if job.placement.next_worker and not saved:  # call off a move that would lose tokens
            self.in_engine.pop(job.attempt.id, None)
            job.placement.movable = False
            self._enter(job, JobState.READY if job.weights else JobState.FINDING_WEIGHTS)
        else:
            self.drop(job)
            self._results.hand_back(job.file, job.placement.next_worker)

    def _take_out(self, job: Job) -> bool:
        """Make a job in the engine ready again. One that was stopping is handed back instead."""
        self._engine.send(ipc.Abort(job.attempt.id))
        if job.state is JobState.STOPPING:
            self._release(job)
            return False
        del self.in_engine[job.attempt.id]
        self._enter(job, JobState.READY)
        return True

    def _answer_if_done(self, job: Job) -> None:
        if job.sequences_left:
            return
        engine = self._engine
        held = engine.slots.held[job.attempt.slot]
        used = held.weights if job.request.follow else job.weights
        assert engine.info and used
        source = msgspec.structs.replace(
            self._source,
            engine=engine.info.engine,
            engine_version=engine.info.version,
            engine_pid=engine.pid,
            dtype=held.loaded.dtype,
        )
        self.drop(job)
        self._tally(job)
        result = result_of(job, held.loaded, used, source, self._clock())
        self._results.answer(job.file, result, durable=job.request.durable)
        self.histograms.add(result.provenance[0])
        engine.served()
        self._backoff.served()
