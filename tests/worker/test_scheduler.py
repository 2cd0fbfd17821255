from rollout_spool.request import Request
from rollout_spool.weights import Weights
from rollout_worker.supervisor.job import Job
from rollout_worker.supervisor.scheduler import Plan, plan

OLD, NEW = Weights("/run/1", "old", 1), Weights("/run/2", "new", 2)


def job(weights, *, running=False, follow=False):
    request = Request(weights_dir="/run/1", prompts=["a"], max_tokens=1, follow=follow)
    return Job(None, request, "", "/run/1", 0, weights=weights, run=0 if running else None)


def test_other_weights_wait_for_the_batch_to_drain_and_are_not_overtaken():
    waiting = [job(NEW), job(OLD)]
    assert plan([job(OLD, running=True), *waiting], OLD) == Plan()
    assert plan(waiting, OLD) == Plan(load=NEW)


def test_followers_swap_in_flight():
    assert plan([job(NEW, running=True, follow=True)], OLD) == Plan(load=NEW)


def test_a_running_request_that_named_its_weights_holds_back_the_swap():
    jobs = [job(NEW, running=True, follow=True), job(OLD, running=True), job(OLD)]
    assert plan(jobs, OLD) == Plan()
