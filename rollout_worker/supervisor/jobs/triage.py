"""Decides what an engine's failure means for the jobs that it held.

1. A failure counts against a request only if the same engine then serves a known good one. After a
   crash that is the next engine, and the request must have run alone and made no progress.
2. An engine that fails that check is replaced, and `health.py` judges the new one.
3. A restart takes minutes, so peers get the requests at once. One that has met a crash before
   stays, and runs in ever smaller batches. So no request goes round the fleet, killing each engine.
4. Once a failure has counted against a request, one peer tries it too. It ends after three in all.
5. It is then the prompt's fault, unless a harmless prompt fails with the same options. NaN is the
   weights' fault, since no valid prompt should cause one.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from rollout_spool.errors import EngineError
from rollout_worker import ipc
from rollout_worker.faults import Fault
from rollout_worker.supervisor.clock import backoff_s
from rollout_worker.supervisor.engine.manager import (
    EngineEvent,
    EngineManager,
    LoadFailed,
    WeightsLoaded,
)
from rollout_worker.supervisor.jobs.checker import (
    Check,
    Checker,
    failed_in_engine,
    load_failure,
    with_a_harmless_prompt,
)
from rollout_worker.supervisor.jobs.dispatcher import Dispatcher
from rollout_worker.supervisor.jobs.health import Health
from rollout_worker.supervisor.jobs.job import Job
from rollout_worker.supervisor.jobs.load_backoff import LoadBackoff
from rollout_worker.supervisor.jobs.result_writer import ResultWriter

log = logging.getLogger(__name__)

FAILURES_ALLOWED = 3
PASSING_TRIES = 6  # with the back-off between them, about 14 s
_CHANGES_ALLOWED = 3


@dataclass
class _Suspicion:
    """What has gone wrong with a job on this worker."""

    failures: int = 0  # that were followed by a check which the engine passed
    bad_outputs: int = 0
    weights_changes: int = 0


class Triage:
    """Stands between the engine and the dispatcher, which sees only what went well."""

    def __init__(
        self,
        engine: EngineManager,
        work: Dispatcher,
        results: ResultWriter,
        backoff: LoadBackoff,
        clock: Callable[[], float],
    ) -> None:
        self._engine, self._work, self._results = engine, work, results
        self._clock = clock
        self._load_failures: Counter[str] = Counter()  # by weights id
        self._suspicions = WeakKeyDictionary[Job, _Suspicion]()
        self.checker = Checker(engine, work.attempt_ids)
        self.health = Health(engine, work, self.checker, backoff, clock)

    def dispatch(self) -> None:
        self.checker.dispatch()
        if not self.checker.needs_the_engine:
            self._work.dispatch(may_load=not self.checker.running)  # a load would void the check

    def handle(self, event: EngineEvent) -> None:
        if self.checker.handle(event):
            return
        match event:
            case ipc.Stepped():
                for output in event.outputs:
                    self._take(output)
            case ipc.Rejected() if job := self._work.in_engine.get(event.attempt_id):
                self._rejected(job, event.failure)
            case ipc.Died() if self._engine.start_failure:
                self._work.abandon()
            case ipc.Died():
                self._crashed(event.failure)
            case LoadFailed():
                self._load_failed(event)
            case WeightsLoaded():
                del self._load_failures[event.weights.weights_id]
                self._work.handle(event)
            case _:
                self._work.handle(event)

    def _suspicion(self, job: Job) -> _Suspicion:
        return self._suspicions.setdefault(job, _Suspicion())

    def _take(self, output: ipc.Output) -> None:
        if (job := self._work.in_engine.get(output.attempt_id)) is None:
            return
        try:
            self._work.take(job, output)
        except EngineError as error:
            self._bad_output(job, ipc.Failure.of(error, error.code))
            return
        if output.finish_reason and not job.request.completions:
            self.health.served(self._engine.slots.held[job.attempt.slot].weights)
        if not job.sequences_left:
            self.health.answered()

    def _rejected(self, job: Job, failure: ipc.Failure) -> None:
        if failure.fault is Fault.WORKER:
            self._work.own_trouble([job], failure)
        elif failure.code in EngineError.codes:
            self._check_beside_the_batch(job, failure)
        else:
            self._work.fail(job, failure.error())

    def _bad_output(self, job: Job, failure: ipc.Failure) -> None:
        engine, suspicion = self._engine, self._suspicion(job)
        held = engine.slots.held[job.attempt.slot]
        suspicion.bad_outputs += 1
        self.health.bad_outputs[job] = failure
        engine.tainted = True
        shared, cause = (
            len(engine.slots.held) > 1,
            "some weights gave logprobs that were not finite",
        )
        if self.health.blames(held.weights):
            self._check_beside_the_batch(job, failure)
            if shared:  # no other weights may meet NaNs in its memory
                self._replace_engine(cause)
        elif held.loaded.swapped and suspicion.bad_outputs <= FAILURES_ALLOWED:
            # The swap may be at fault, and then so is all that was drawn since.
            suspects = self._replace_engine("logprobs after a swap were not finite")
            for suspect in suspects:
                self._work.discard_samples(suspect)
            self._pass_on(suspects)
            self.health.examine(held.weights, lambda: None)
        elif shared:
            self._replace_engine(cause)
            self.health.examine(held.weights, partial(self._count_against, job, failure))
        else:
            self._check_beside_the_batch(job, failure)

    def _check_beside_the_batch(self, job: Job, failure: ipc.Failure) -> None:
        """The engine is alive, and has failed on this job alone."""
        weights = self._engine.slots.held[job.attempt.slot].weights
        if not self._work.hold(job):
            return
        if self.health.blames(weights):
            self.health.refuse(job, failure)
            return

        def passed() -> None:
            self.health.served(weights)
            self._count_against(job, failure)

        def failed(_: ipc.Failure) -> None:
            # The job may have broken the engine for good, as a failed assertion on a GPU does.
            self._engine.stop(cause=failure.message)
            self._crashed(failure, refused=job)

        self.checker.add(
            Check(weights, passed, failed, partial(self._work.retry, job), alone=False)
        )

    def _replace_engine(self, cause: str) -> list[Job]:
        """Returns the jobs that were running."""
        log.warning("restarting the engine, since %s", cause)
        self._engine.stop(cause=cause)
        self.checker.skip_all()
        return self._work.interrupt()

    def _crashed(self, failure: ipc.Failure, refused: Job | None = None) -> None:
        """The engine is gone. If it was ended for failing a check, it had `refused` this job."""
        suspects = [job for job in self._work.jobs if job.in_engine or job in self._work.held]
        self.checker.skip_all()
        self._work.interrupt()
        if refused:
            self._work.retry(refused)
        if failure.fault is Fault.WORKER:
            self._work.own_trouble(list(self._work.jobs), failure)
            return
        count = len(suspects)
        likeliest = (job.weights for job in (refused, *suspects, *self._work.jobs) if job)
        weights = next(filter(None, likeliest), self.health.good)
        for job in suspects:
            if self.health.blames(job.weights) and job in self._work.jobs:
                self.health.refuse(job, failure)
        self._pass_on(suspects)
        self._work.narrow(suspects, to=max(1, count // 4))

        def if_well() -> None:
            for job in suspects:
                if job.attempt.advanced:
                    self._suspicion(job).failures = 0
                elif count == 1:
                    self._count_against(job, failure, crashed=refused is None)

        if weights and not self.health.blames(weights) and not self.health.cause:
            self.health.examine(weights, if_well)

    def _pass_on(self, suspects: list[Job]) -> None:
        """Give the peers what would wait for a new engine, but for jobs that met a crash before."""
        for job in list(self._work.jobs):
            stays = job.placement.max_batch < math.inf or (job in suspects and job.saved.met_crash)
            if stays or not job.placement.movable or not self._work.peer_may_serve(job):
                continue
            if job not in suspects or self._results.mark(job, "crashed"):
                self._work.hand_back(job)

    def _count_against(self, job: Job, failure: ipc.Failure, *, crashed: bool = False) -> None:
        """The engine failed on this job, and has since shown that it is healthy."""
        if job not in self._work.jobs:
            return
        self._suspicion(job).failures += 1
        failures = self._suspicion(job).failures + bool(job.saved.failed_on)
        has_peer = self._work.peer_may_serve(job)
        if has_peer and not job.saved.failed_on and self._results.mark(job, "failed"):
            log.warning("leaving a request to another worker: %s", failure.message, extra=job.tag)
            self._work.hand_back(job)
        elif failures < FAILURES_ALLOWED:
            self._work.retry(job)
        elif failure.code == "nonfinite_logprob":
            self._work.fail(job, failure.error())
        elif failures >= 2 * FAILURES_ALLOWED:  # each check of its options has been cut short
            self._work.fail(job, EngineError(failure.message, detail=failure.detail))
        else:
            self._blame_prompt_or_options(job, failure, failures, crashed)

    def _blame_prompt_or_options(
        self, job: Job, failure: ipc.Failure, failures: int, crashed: bool
    ) -> None:
        def end(message: str, code: str, cause: ipc.Failure) -> None:
            if job in self._work.jobs:
                error = EngineError(f"{message} {cause.message}", code, detail=cause.detail)
                self._work.fail(job, error)

        def passed() -> None:
            alone = " with no other running" * crashed
            message = f"a healthy engine failed on this request {failures} times{alone}; last,"
            end(message, "engine_crashed" if crashed else "prompt_failed", failure)

        def failed(cause: ipc.Failure) -> None:
            end("a healthy engine fails on these options with any prompt:", "engine_error", cause)
            if alone and self._engine.weights:  # it may be broken for good
                self._engine.stop(cause=cause.message)

        assert job.weights
        alone, request = job not in self._work.held, with_a_harmless_prompt(job.request)
        retry = partial(self._work.retry, job)
        self.checker.add(Check(job.weights, passed, failed, retry, request, alone))

    def _load_failed(self, event: LoadFailed) -> None:
        if event.engine_lost or event.slot_lost:
            self._work.interrupt(None if event.engine_lost else event.slot)
        failure, weights_id = event.failure, event.weights.weights_id
        self._load_failures[weights_id] += 1
        if (failures := self._load_failures[weights_id]) < _tries(event):
            if failure.fault is Fault.PASSING:
                self._work.load_at = self._clock() + backoff_s(failures)
            if event.engine_lost:
                self._pass_on([])
            return
        del self._load_failures[weights_id]
        jobs = self._work.jobs_for(event.weights, event.slot)
        if failed_in_engine(event) and failure.fault is not Fault.WORKER:
            failure = load_failure(event)
            if not self.health.blames(event.weights):
                self.health.failed_on(event.weights, failure)
                return
        for job in list(jobs) if failure.code == "weights_changed" else ():
            (suspicion := self._suspicion(job)).weights_changes += 1
            if (
                not (job.in_engine or job in self._work.held)
                and suspicion.weights_changes <= _CHANGES_ALLOWED
            ):
                jobs.remove(job)  # without a stamp, it takes whatever is there now
                self._work.find_weights_again(job)
        self._work.weights_failed(jobs, failure)


def _tries(event: LoadFailed) -> int:
    """How often a load that fails in this way is tried."""
    failure = event.failure
    if failure.fault is Fault.WORKER:  # it has a back-off of its own
        return 1
    if failure.fault is Fault.PASSING:
        return PASSING_TRIES
    if failure.code == "engine_crashed":
        return FAILURES_ALLOWED
    fresh_may_do_better = event.was_swap or failure.code == "witness_mismatch"
    return 2 if failed_in_engine(event) and fresh_may_do_better else 1
