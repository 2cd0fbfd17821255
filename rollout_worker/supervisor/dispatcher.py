"""Sees claimed jobs through the engine, and decides what each engine failure means for them."""

import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable

import msgspec

from rollout_spool import weights
from rollout_spool.errors import EngineError, RolloutError, WeightsError
from rollout_spool.result import Provenance
from rollout_spool.weights import Weights
from rollout_worker import ipc as m
from rollout_worker.supervisor import scheduler
from rollout_worker.supervisor.engine_manager import EngineManager
from rollout_worker.supervisor.job import Job
from rollout_worker.supervisor.result_writer import ResultWriter

log = logging.getLogger(__name__)

_BENCH_S = 120.0  # how long a worker that failed a load leaves the queue to those that have not
_CHANGES_ALLOWED = 3


class Dispatcher:
    """Touches no file. A job that it drops from `jobs` unanswered is handed back by the caller."""

    def __init__(
        self,
        engine: EngineManager,
        outbox: ResultWriter,
        source: Provenance,
        peer_may_load: Callable[[str], bool],
        clock: Callable[[], float],
    ) -> None:
        self._engine = engine
        self._outbox = outbox
        self._source = source
        self._peer_may_load = peer_may_load
        self._clock = clock
        self._runs = itertools.count()
        self._running: dict[int, Job] = {}
        self._load_failures: Counter[str] = Counter()
        self._benched_until = 0.0
        self.jobs: list[Job] = []  # in the order they were claimed
        self.unloadable: deque[str] = deque(maxlen=16)
        self.start_failure: m.Failure | None = None
        self.steps = self.tokens = self.loads = 0

    @property
    def benched(self) -> bool:
        return self._clock() < self._benched_until and self._peer_may_load(self.unloadable[-1])

    def drop(self, job: Job) -> None:
        self.jobs.remove(job)
        if job.run is not None:
            del self._running[job.run]
            if job.sequences_left:
                self._engine.send(m.Abort(job.run))

    def fail(self, job: Job, error: RolloutError) -> None:
        self.drop(job)
        self._outbox.fail(job.place, job.digest, error)

    def dispatch(self) -> None:
        engine = self._engine
        if engine.phase != "ready":
            return
        plan = scheduler.plan(self.jobs, engine.weights)
        for job in plan.start:
            assert engine.loaded
            stamp, found = job.request.weights_id, engine.loaded.weights_id
            # A Hub model's id is not known until it is loaded.
            if job.weights and job.weights.on_hub and stamp not in (None, found):
                self.fail(job, weights.changed_error(job.location, stamp, found))
                continue
            run = next(self._runs)
            self._running[run] = job
            engine.send(m.Add(run, msgspec.json.encode(job.request), job.begin(run, self._clock())))
        if plan.load:
            if engine.tainted:  # it is about to be replaced
                self._interrupt()
            engine.load(plan.load)

    def _interrupt(self) -> None:
        for job in self._running.values():
            job.interrupt()
        self._running.clear()

    def listen(self) -> None:
        for event in self._engine.events(working=bool(self._running)):
            match event:
                case m.Ready():
                    self.start_failure = None
                case m.Loaded():
                    self._loaded(event)
                case m.LoadRefused():
                    self._refuse_load(event.failure)
                case m.NeedsRestart():
                    self._interrupt()
                case m.Accepted() if job := self._running.get(event.run):
                    job.prompt_token_ids, job.skipped = event.prompt_token_ids, event.skipped
                    self._answer_if_done(job)
                case m.Rejected() if job := self._running.get(event.run):
                    self.fail(job, event.failure.error())
                case m.Stepped():
                    self.steps += event.steps
                    for output in event.outputs:
                        self._take(output)
                case m.Died():
                    self._died(event.failure)

    def _waiting_for(self, wanted: Weights | None) -> list[Job]:
        return [job for job in self.jobs if job.can_use(wanted)]

    def _loaded(self, event: m.Loaded) -> None:
        self.loads += 1
        self._load_failures.clear()
        for job in self._waiting_for(self._engine.loading):
            job.load_seconds = event.seconds

    def _take(self, output: m.Output) -> None:
        self.tokens += len(output.token_ids)
        if (job := self._running.get(output.run)) is None:
            return
        try:
            job.take(output)
        except EngineError as error:
            self._engine.tainted = True
            self.fail(job, error)
        else:
            self._answer_if_done(job)

    def _answer_if_done(self, job: Job) -> None:
        if not job.sequences_left:
            info, loaded = self._engine.info, self._engine.loaded
            assert info and loaded
            source = msgspec.structs.replace(
                self._source,
                engine=info.engine,
                engine_version=info.version,
                engine_pid=self._engine.pid,
                dtype=loaded.dtype,
            )
            self.drop(job)
            used = self._engine.weights if job.request.follow else job.weights
            result = job.result(loaded, used.version if used else None, source, self._clock())
            result.logprob_convention = (
                "raw" if job.request.completions else self._engine.convention
            )
            self._outbox.answer(job.place, result)
            self._engine.served()

    def _refuse_load(self, failure: m.Failure) -> None:
        for job in self._waiting_for(self._engine.loading):
            job.weights_changes += 1
            if (
                failure.code == "weights_changed"
                and job.run is None
                and job.weights_changes <= _CHANGES_ALLOWED
            ):
                job.weights = None  # look again: without a stamp, it takes what is there
            else:
                self.fail(job, failure.error())

    def _died(self, failure: m.Failure) -> None:
        if self._engine.phase == "loading":
            self._interrupt()
        self._running.clear()
        if self._engine.phase == "starting":
            self.start_failure = failure
            self.jobs.clear()
        elif self._engine.phase == "loading":
            self._died_loading(failure)
        elif culprit := scheduler.after_crash(self.jobs):
            message = (
                f"the engine failed on this request {culprit.crashes_alone} times with no other "
                f"running; last, {failure.message}"
            )
            self.fail(culprit, EngineError(message, "engine_crashed", detail=failure.detail))

    def _died_loading(self, failure: m.Failure) -> None:
        wanted = self._engine.loading
        assert wanted
        mismatch = failure.code == "witness_mismatch"
        if failure.code in WeightsError.codes and not mismatch:
            self._refuse_load(failure)
            return
        if failure.code == "engine_crashed":
            tries = scheduler.CRASHES_ALLOWED
        else:  # a swap may fail where a fresh engine would not
            tries = 2 if mismatch or self._engine.weights else 1
        self._load_failures[wanted.weights_id] += 1
        if self._load_failures[wanted.weights_id] < tries:
            return
        del self._load_failures[wanted.weights_id]
        # The fault may be this worker's, such as a GPU in use. Only the last one to fail says so.
        self.unloadable.append(wanted.weights_id)
        self._benched_until = self._clock() + _BENCH_S
        benched = self.benched
        for job in self._waiting_for(wanted):
            if benched:
                log.warning("leaving request %r to other workers", job.place.request_id)
                self.drop(job)
            else:
                message = f"the engine cannot load {wanted.location}: {failure.message}"
                code = failure.code if mismatch else "load_failed"
                self.fail(job, WeightsError(message, code, detail=failure.detail))
