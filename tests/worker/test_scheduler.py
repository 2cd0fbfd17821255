from rollout_worker.supervisor.job import JobState
from rollout_worker.supervisor.scheduler import Plan, plan
from tests.worker.fakes import NEW, OLD, new_job


def job(weights, state=JobState.READY, **options):
    made = new_job(**options)
    made.weights, made.state = weights, state
    return made


def test_other_weights_wait_for_the_batch_to_drain_and_are_not_overtaken():
    waiting = [job(NEW), job(OLD)]
    for state in JobState.RUNNING, JobState.STOPPING:
        assert plan([job(OLD, state), *waiting], OLD) == Plan()
    assert plan(waiting, OLD) == Plan(load_for=waiting[0])


def test_a_job_whose_weights_are_not_found_holds_up_no_other():
    jobs = [job(None, JobState.FINDING_WEIGHTS), job(OLD)]
    assert plan(jobs, OLD) == Plan(start=jobs[1:])


def test_followers_swap_in_flight():
    follower = job(NEW, JobState.RUNNING, follow=True)
    assert plan([follower], OLD) == Plan(load_for=follower)


def test_a_running_request_that_named_its_weights_holds_back_the_swap():
    jobs = [job(NEW, JobState.RUNNING, follow=True), job(OLD, JobState.RUNNING), job(OLD)]
    assert plan(jobs, OLD) == Plan()


def test_one_jobs_limit_on_the_batch_binds_those_before_and_after_it():
    jobs = [job(OLD) for _ in range(4)]
    jobs[1].max_concurrent_jobs = 2
    assert plan(jobs, OLD).start == jobs[:2]
    jobs[1].max_concurrent_jobs = 1
    assert plan(jobs, OLD).start == jobs[:1]
