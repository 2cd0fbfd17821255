from rollout_worker.supervisor.backlog import COURTESY_S, PATIENCE_S, Backlog, Waiting


def backlog_of(*names, priority=None, batch=None):
    """Requests in order of age. The first letter of a name is its weights."""
    backlog = Backlog()
    for age, name in enumerate(names):
        backlog.add(Waiting(-(priority or {}).get(name, 0), age, name, name[0], batch, 0.0))
    return backlog


def pick(backlog, location, *, busy=False, held=(), now=0.0):
    entry = backlog.pick(location, busy=busy, held_batches=held, now=now)
    return entry and entry.request_id


def test_requests_for_the_loaded_weights_go_first_and_oldest_first():
    backlog = backlog_of("a1", "b1", "a2", "b2")
    assert (pick(backlog, None), pick(backlog, "b")) == ("a1", "b1")
    backlog.discard("b1")
    assert pick(backlog, "b") == "b2"


def test_a_busy_worker_leaves_other_weights_to_others():
    assert pick(backlog_of("b1"), "a", busy=True) is None


def test_a_request_that_has_waited_long_enough_stops_being_overtaken():
    backlog, late = backlog_of("b1", "a1"), PATIENCE_S + 1
    assert pick(backlog, "a", busy=True, now=late) is None
    assert pick(backlog, "a", now=late) == "b1"


def test_newly_loaded_weights_get_a_full_turn():
    backlog = backlog_of("b1", "a1")
    backlog.begin_turn(100)
    assert pick(backlog, "a", now=101) == "a1"


def test_priority_beats_age_and_loaded_weights():
    backlog = backlog_of("a1", "b1", "b2", priority={"b2": 1})
    assert (pick(backlog, "a", busy=True), pick(backlog, "a")) == (None, "b2")


def test_the_other_parts_of_a_batch_are_left_to_others_for_a_moment():
    backlog = backlog_of("a1", batch="x")
    assert pick(backlog, "a", busy=True, held={"x"}) is None
    assert pick(backlog, "a", busy=True, held={"x"}, now=COURTESY_S + 1) == "a1"
