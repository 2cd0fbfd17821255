"""Owns the jobs: sees them through the engine, and decides what each failure means for them."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable

import msgspec

from rollout_spool.checkpoints import weights
from rollout_spool.checkpoints.history import History
from rollout_spool.checkpoints.weights import Weights
from rollout_spool.errors import EngineError, RolloutError, WeightsError
from rollout_spool.records.result import Provenance
from rollout_worker import ipc
from rollout_worker.faults import Fault
from rollout_worker.supervisor.clock import backoff_s
from rollout_worker.supervisor.engine.manager import (
    EngineEvent,
    EngineManager,
    LoadFailed,
    Phase,
    WeightsLoaded,
)
from rollout_worker.supervisor.jobs import scheduler
from rollout_worker.supervisor.jobs.job import Job, JobState
from rollout_worker.supervisor.jobs.load_backoff import LoadBackoff
from rollout_worker.supervisor.jobs.result_writer import ResultWriter
from rollout_worker.supervisor.jobs.timing import Histograms

log = logging.getLogger(__name__)

CRASHES_ALLOWED = 3
PASSING_TRIES = 6  # with the back-off between them, about 14 s
# A request whose workers keep being lost before it makes progress first runs alone, so that no
# other shares the blame, and in the end fails.
LOSSES_BEFORE_RUNNING_ALONE = 3
LOSSES_ALONE_ALLOWED = 5
WIDEN_AFTER_S = 30.0
DRAWING_PER_SWAP = 2.0  # after a swap in flight, the engine draws for this many times as long
_CHANGES_ALLOWED = 3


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
        self._attempt_ids = itertools.count()
        self._in_engine: dict[int, Job] = {}  # by attempt id
        self._load_failures: Counter[str] = Counter()  # by weights id
        self._load_at = self._swap_at = 0.0
        self._suspects: set[Job] = set()
        self.jobs: list[Job] = []  # in the order they were claimed
        self.histograms = Histograms()

    @property
    def working(self) -> bool:
        return bool(self._in_engine)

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
        elif job.saved.losses_without_progress >= LOSSES_BEFORE_RUNNING_ALONE:
            job.max_concurrent_jobs = 1
            self._suspects.add(job)

    def set_weights(self, job: Job, found: Weights, named: Weights | None = None) -> None:
        """Give a job the weights that it names or, for a follower, the newest of their run."""
        job.weights, job.named_version = found, named.version if named else job.named_version
        if job.state is JobState.FINDING_WEIGHTS:
            self._enter(job, JobState.READY)

    def roll_back(self, job: Job, history: History) -> None:
        """Take a follower off weights that its run has abandoned, and drop what they drew."""
        job.named_version = None  # so it joins no running batch, which may be on such weights
        if job.state is JobState.RUNNING:
            self._engine.send(ipc.Abort(job.attempt_id))
            del self._in_engine[job.attempt_id]
            self._enter(job, JobState.READY)
        if not job.in_engine:  # else it is on its way to another worker, which will do this
            job.discard_abandoned(history)

    def fail(self, job: Job, error: RolloutError) -> None:
        self.drop(job)
        self._results.fail(job.file, job.digest, error)

    def drop(self, job: Job) -> None:
        """Forget a job, and leave its claim as it is."""
        self.jobs.remove(job)
        self._suspects.discard(job)
        if job.in_engine:
            del self._in_engine[job.attempt_id]
            if job.sequences_left:
                self._engine.send(ipc.Abort(job.attempt_id))

    def hand_back(self, job: Job, *, to: str | None = None) -> None:
        """Give a job to the queue, or to one worker, with every token that the engine has drawn."""
        job.next_worker = to
        if job.state is JobState.RUNNING:
            self._enter(job, JobState.STOPPING)
            self._engine.send(ipc.Stop(job.attempt_id))
        elif job.state is not JobState.STOPPING:
            self._release(job)

    def abandon(self) -> None:
        """Hand back every job with the tokens that have arrived, without waiting for the engine."""
        for job in list(self.jobs):
            job.next_worker = None
            self._release(job)

    def save_progress(self, older_than_s: float) -> None:
        now = self._clock()
        for job in self.jobs:
            if job.unsaved and now - job.saved_at >= older_than_s:
                job.saved_at = now
                self._tally(job)
                job.movable = self._results.save(job)
                if job.movable and job in self._suspects:
                    self._suspects.remove(job)
                    job.max_concurrent_jobs = float("inf")

    def dispatch(self) -> None:
        engine = self._engine
        if engine.phase is not Phase.READY:
            return
        if any(job.state is JobState.READY for job in self.jobs):
            self._widen_batch()
        plan = scheduler.plan(self.jobs, engine.slots, may_swap=self._clock() >= self._swap_at)
        for job in plan.overtaken:
            job.was_overtaken = True
        for job, slot in plan.start.items():
            self._start(job, slot)
        for job in self._in_engine.values():
            engine.slots.touch(job.slot)
        if (wanting := plan.load_for) and self._clock() >= self._load_at:
            assert wanting.weights
            if wanting in self._suspects:
                self._results.mark_alone(wanting)
            engine.load(wanting.weights, plan.load_into)

    def handle(self, event: EngineEvent) -> None:
        match event:
            case WeightsLoaded():
                self._loaded(event)
            case ipc.Accepted() if job := self._in_engine.get(event.attempt_id):
                job.accept(event)
                self._answer_if_done(job)
            case ipc.Stepped():
                for output in event.outputs:
                    self._take(output)
            case ipc.Rejected() if job := self._in_engine.get(event.attempt_id):
                if event.failure.fault is Fault.WORKER:
                    self._own_trouble([job], event.failure)
                else:
                    self.fail(job, event.failure.error())
            case ipc.Stopped() if job := self._in_engine.get(event.attempt_id):
                self._release(job)
            case ipc.NeedsRestart():
                self._interrupt()
            case ipc.Died() if self._engine.start_failure:
                self.abandon()
            case ipc.Died():
                self._crashed(event.failure)
            case LoadFailed():
                self._load_failed(event)

    def weights_failed(self, jobs: list[Job], failure: ipc.Failure, *, in_engine: bool) -> None:
        """These jobs' weights cannot be found or loaded, and trying again here will not help."""
        if failure.fault is Fault.WORKER:
            self._own_trouble(jobs, failure)
            return
        for job in jobs:
            weights_id = job.weights.weights_id if job.weights else None
            if failure.fault is not Fault.WEIGHTS and self._backoff.leave_to_peers(
                job.weights_key, weights_id, whole_queue=in_engine
            ):
                log.warning(
                    "leaving a request to other workers: %s", failure.message, extra=job.tag
                )
                self.hand_back(job)
            else:
                self.fail(job, failure.error())

    def _own_trouble(self, jobs: list[Job], failure: ipc.Failure) -> None:
        log.error("trouble of this worker's own: %s", failure.message)
        self._backoff.own_trouble({job.weights_key for job in jobs}, failure.message)
        for job in jobs:
            self.hand_back(job)

    def _loaded(self, event: WeightsLoaded) -> None:
        del self._load_failures[event.weights.weights_id]
        for job in self._in_engine.values():
            self._tally(job)
            job.stood_still(event.paused_seconds)
            self._swap_at = self._clock() + DRAWING_PER_SWAP * event.paused_seconds
        for job in self._waiting_for(event.weights, event.slot):
            job.reloaded, job.was_overtaken = True, False
            self._backoff.loaded(job.weights_key)

    def _widen_batch(self) -> None:
        """Undo the limit that a crash set, step by step, while the engine runs well."""
        now, running = self._clock(), self._in_engine.values()
        if running and all(job.advanced and now - job.since >= WIDEN_AFTER_S for job in running):
            for job in self.jobs:
                if job not in self._suspects:
                    job.max_concurrent_jobs *= 2

    def _enter(self, job: Job, state: JobState) -> None:
        self._tally(job)
        job.state, job.since = state, self._clock()

    def _tally(self, job: Job) -> None:
        job.tally(self._engine.downtime.read(), self._engine.restart_cause)

    def _start(self, job: Job, slot: int) -> None:
        assert job.weights
        loaded = self._engine.slots.held[slot].loaded
        stamp, found = job.request.weights_id, loaded.weights_id
        if job.weights.on_hub and stamp not in (None, found):  # known only once they are loaded
            self.fail(job, weights.changed_error(job.location, stamp, found))
            return
        if job in self._suspects:
            self._results.mark_alone(job)
        settings, job.slot = self._engine.settings, slot
        self._engine.send(job.begin(next(self._attempt_ids), loaded, settings, self._clock()))
        self._enter(job, JobState.RUNNING)
        self._in_engine[job.attempt_id] = job

    def _release(self, job: Job) -> None:
        self._tally(job)
        if not self._results.save(job) and job.next_worker:  # a move is not worth its tokens
            self._in_engine.pop(job.attempt_id, None)
            job.movable = False
            self._enter(job, JobState.READY if job.weights else JobState.FINDING_WEIGHTS)
        else:
            self.drop(job)
            self._results.hand_back(job.file, job.next_worker)

    def _waiting_for(self, wanted: Weights, slot: int | None) -> list[Job]:
        return [
            job
            for job in self.jobs
            if job.can_use(wanted) and (not job.in_engine or slot in (None, job.slot))
        ]

    def _take(self, output: ipc.Output) -> None:
        if (job := self._in_engine.get(output.attempt_id)) is None:
            return
        try:
            job.take(output)
        except EngineError as error:
            self._bad_output(job, error)
        else:
            self._answer_if_done(job)

    def _bad_output(self, job: Job, error: EngineError) -> None:
        """Only a fresh engine can show that the fault lies in the weights, and not in a swap."""
        job.bad_outputs += 1
        if self._engine.slots.held[job.slot].loaded.swapped and job.bad_outputs <= CRASHES_ALLOWED:
            log.warning("restarting the engine, since logprobs after a swap were not finite")
            self._engine.stop(cause="logprobs after a swap were not finite")
            for suspect in self._interrupt():
                suspect.discard_all()
            return
        self._engine.tainted = True
        self.fail(job, error)
        if len(self._engine.slots.held) > 1:
            log.info("restarting the engine, so that no other weights meet NaNs in its memory")
            self._engine.stop(cause="some weights gave logprobs that were not finite")
            self._interrupt()

    def _answer_if_done(self, job: Job) -> None:
        if job.sequences_left:
            return
        engine = self._engine
        held = engine.slots.held[job.slot]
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
        result = job.result(held.loaded, used, source, self._clock())
        self._results.answer(job.file, result)
        self.histograms.add(result.provenance[0])
        engine.served()
        self._backoff.served()

    def _interrupt(self, slot: int | None = None) -> list[Job]:
        """The engine is gone, or one slot. Returns the jobs that ran there, with their tokens."""
        interrupted = []
        for job in [job for job in self._in_engine.values() if slot in (None, job.slot)]:
            self._engine.send(ipc.Abort(job.attempt_id))  # it may be tokenizing still
            if job.state is JobState.STOPPING:
                self._release(job)
            else:
                del self._in_engine[job.attempt_id]
                self._enter(job, JobState.READY)
                interrupted.append(job)
        return interrupted

    def _crashed(self, failure: ipc.Failure) -> None:
        """Retry in smaller batches, until the request that crashes the engine is found alone."""
        count = len(self._in_engine)
        suspects = self._interrupt()
        if failure.fault is Fault.WORKER:
            self._own_trouble(list(self.jobs), failure)
            return
        self.jobs.sort(key=lambda job: job.advanced)  # those that got nowhere are tried first
        for job in suspects:
            job.max_concurrent_jobs = max(1, count // 4)
            job.crashes_alone = 0 if job.advanced else job.crashes_alone + (count == 1)
            if job.crashes_alone >= CRASHES_ALLOWED:
                message = (
                    f"the engine failed on this request {job.crashes_alone} times with no other "
                    f"running; last, {failure.message}"
                )
                self.fail(job, EngineError(message, "engine_crashed", detail=failure.detail))

    def _load_failed(self, event: LoadFailed) -> None:
        if event.engine_lost:
            self._interrupt()
        elif event.slot_lost:
            self._interrupt(event.slot)
        failure, weights_id = event.failure, event.weights.weights_id
        jobs = self._waiting_for(event.weights, event.slot)
        mismatch = failure.code == "witness_mismatch"
        in_engine = event.engine_lost and (mismatch or failure.code not in WeightsError.codes)
        tries = next(
            count
            for applies, count in (
                (failure.fault is Fault.WORKER, 1),  # it backs off by itself
                (failure.fault is Fault.PASSING, PASSING_TRIES),
                (failure.code == "engine_crashed", CRASHES_ALLOWED),
                (in_engine and (mismatch or event.was_swap), 2),  # a fresh engine may do better
                (True, 1),
            )
            if applies
        )
        self._load_failures[weights_id] += 1
        if (failures := self._load_failures[weights_id]) < tries:
            self._load_at = self._clock() + backoff_s(failures) * (failure.fault is Fault.PASSING)
            return
        del self._load_failures[weights_id]
        if in_engine and failure.fault is not Fault.WORKER:  # such as a GPU in use: peers try too
            message = f"the engine cannot load {event.weights.location}: {failure.message}"
            failure = ipc.Failure(
                failure.code if mismatch else "load_failed", message, failure.detail
            )
        for job in list(jobs) if failure.code == "weights_changed" else ():
            job.weights_changes += 1
            if not job.in_engine and job.weights_changes <= _CHANGES_ALLOWED:
                jobs.remove(job)  # look again: without a stamp, it takes what is there
                job.weights = None
                self._enter(job, JobState.FINDING_WEIGHTS)
        self.weights_failed(jobs, failure, in_engine=in_engine)
