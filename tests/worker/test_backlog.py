from rollout_worker.supervisor.intake.backlog import PATIENCE_S, SESSION_WAIT_S, Backlog, Waiting


def backlog_of(*names, priority=None, owners=None):
    """Requests in order of age. The first letter of a name is its weights."""
    backlog = Backlog("us")
    for age, name in enumerate(names):
        rank, owner = -(priority or {}).get(name, 0), (owners or {}).get(name)
        backlog.add(Waiting(rank, age, name, name[0], 8, 0.0, owner))
    return backlog


def pick(backlog, key, *, busy=False, refused=(), now=0.0):
    entry = backlog.pick(key, busy=busy, takes=lambda key: key not in refused, now=now)
    return entry and entry.request_id


def test_requests_for_the_loaded_weights_go_first_and_oldest_first():
    backlog = backlog_of("a1", "b1", "a2", "b2")
    assert (pick(backlog, None), pick(backlog, "b")) == ("a1", "b1")
    backlog.discard("b1")
    assert (pick(backlog, "b"), backlog.sequences("a"), backlog.sequences("b")) == ("b2", 16, 8)


def test_a_busy_worker_leaves_other_weights_to_others():
    assert pick(backlog_of("b1"), "a", busy=True) is None


def test_a_request_that_has_waited_long_enough_stops_being_overtaken():
    backlog, late = backlog_of("b1", "a1"), PATIENCE_S + 1
    assert pick(backlog, "a", busy=True, now=late) is None
    assert pick(backlog, "a", now=late) == "b1"


def test_newly_loaded_weights_get_a_full_turn_but_a_runs_next_version_does_not():
    backlog = backlog_of("b1", "a1")
    backlog.begin_turn("a", 100)
    assert pick(backlog, "a", now=101) == "a1"
    backlog.begin_turn("a", 100 + PATIENCE_S)
    assert pick(backlog, "a", now=101 + PATIENCE_S) == "b1"


def test_priority_beats_age_and_loaded_weights():
    backlog = backlog_of("a1", "b1", "b2", priority={"b2": 1})
    assert (pick(backlog, "a", busy=True), pick(backlog, "a")) == (None, "b2")


def test_weights_that_are_left_to_peers_hold_up_no_others():
    assert pick(backlog_of("b1", "a1"), "a", busy=True, refused="b", now=100) == "a1"


def test_another_workers_session_is_left_to_it_for_a_moment():
    backlog = backlog_of("a1", owners={"a1": "them"})
    assert (pick(backlog, "a"), backlog.sequences("a")) == (None, 0)
    assert pick(backlog, "a", now=SESSION_WAIT_S) == "a1"


def test_our_own_session_may_overtake_but_not_a_higher_priority():
    backlog = backlog_of("a1", "a2", "a3", priority={"a3": 1}, owners={"a2": "us"})
    assert backlog.session_turn(backlog.entries["a1"]).request_id == "a2"
    assert backlog.session_turn(backlog.entries["a3"]) is None
