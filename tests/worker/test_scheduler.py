from rollout_spool.checkpoints.weights import Weights
from rollout_worker import ipc
from rollout_worker.supervisor.engine.slots import Resident, Slots
from rollout_worker.supervisor.jobs.job import JobState
from rollout_worker.supervisor.jobs.scheduler import Plan, plan
from tests.worker.fakes import NEW, OLD, new_job

A, A2, B, C = (Weights(f"/{name}", name, 1, base=OLD) for name in ("a", "a2", "b", "c"))


def job(weights, state=JobState.READY, **options):
    made = new_job(**options)
    made.weights, made.state = weights, state
    return made


def running(weights, slot, **options):
    made = job(weights, JobState.RUNNING, **options)
    made.slot = slot
    return made


def holding(*weights, max_adapters=0):
    loaded = ipc.Loaded("", "float32", 0, None, None, max_adapters=max_adapters)
    return Slots({slot: Resident(each, loaded) for slot, each in enumerate(weights)})


def test_other_weights_wait_for_the_batch_to_drain_and_are_not_overtaken():
    waiting = [job(NEW), job(OLD)]
    for state in JobState.RUNNING, JobState.STOPPING:
        assert plan([job(OLD, state), *waiting], holding(OLD)) == Plan()
    assert plan(waiting, holding(OLD)) == Plan(load_for=waiting[0])


def test_a_job_whose_weights_are_not_found_holds_up_no_other():
    jobs = [job(None, JobState.FINDING_WEIGHTS), job(OLD)]
    assert plan(jobs, holding(OLD)) == Plan(start={jobs[1]: 0})


def test_followers_swap_in_flight():
    follower = job(NEW, JobState.RUNNING, follow=True)
    assert plan([follower], holding(OLD)) == Plan(load_for=follower)


def test_a_running_request_that_named_its_weights_holds_back_the_swap():
    jobs = [job(NEW, JobState.RUNNING, follow=True), job(OLD, JobState.RUNNING), job(OLD)]
    assert plan(jobs, holding(OLD)) == Plan()


def test_one_jobs_limit_on_the_batch_binds_those_before_and_after_it():
    jobs = [job(OLD) for _ in range(4)]
    jobs[1].max_concurrent_jobs = 2
    assert list(plan(jobs, holding(OLD)).start) == jobs[:2]
    jobs[1].max_concurrent_jobs = 1
    assert list(plan(jobs, holding(OLD)).start) == jobs[:1]


def test_an_adapter_waits_its_turn_on_an_engine_without_slots():
    assert plan([running(A, 0), job(B)], holding(A)) == Plan()


def test_the_base_has_a_slot_beyond_those_of_the_adapters():
    jobs = [running(A, 0), job(B), job(OLD)]
    assert plan(jobs, holding(A, B, max_adapters=2)) == Plan({jobs[1]: 1}, jobs[2], 2)


def test_the_adapter_that_has_been_idle_longest_makes_room_and_a_busy_one_never():
    slots, late = holding(OLD, A, B, max_adapters=2), job(C)
    assert plan([late], slots).load_into == 1
    slots.touch(1)
    assert plan([late], slots).load_into == 2
    assert plan([job(B), late], slots).load_into == 1
    assert plan([running(A, 1), running(B, 2), late, job(A)], slots) == Plan()


def test_one_runs_followers_move_while_other_slots_run_and_take_new_jobs():
    jobs = [running(B, 1), running(A2, 0, follow=True), job(B)]
    assert plan(jobs, holding(A, B, max_adapters=2)) == Plan({jobs[2]: 1}, jobs[1], 0)


def test_followers_get_a_slot_apart_from_a_request_that_would_hold_them_back_if_there_is_one():
    jobs = [running(A, 0), job(A, follow=True)]
    assert plan(jobs, holding(A, max_adapters=2)) == Plan(load_for=jobs[1], load_into=1)
    assert plan(jobs, holding(A, max_adapters=1)) == Plan({jobs[1]: 0})


def test_a_new_base_waits_for_every_slot_and_nothing_starts_meanwhile():
    follower, slots = running(NEW, 0, follow=True), holding(OLD, A, max_adapters=2)
    assert plan([follower, running(A, 1), job(A)], slots) == Plan()
    assert plan([follower, job(A)], slots) == Plan(load_for=follower)


def test_a_job_that_must_run_alone_is_not_even_loaded_beside_others():
    jobs = [running(A, 0), job(B)]
    jobs[1].max_concurrent_jobs = 1
    assert plan(jobs, holding(A, max_adapters=2)) == Plan()
