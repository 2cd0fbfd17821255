import math
import random

import pytest

from rollout_worker.supervisor.intake.reading_list import READERS, ReadingList


def drain(unread, now):
    return list(iter(lambda: unread.pop(now), None))


def test_in_a_small_fleet_all_is_read_at_once_and_in_order():
    unread = ReadingList()
    unread.add("cb", 0.0, READERS)
    unread.add("ad", 1.0, READERS)
    unread.discard("d")
    assert (drain(unread, 1.0), len(unread)) == (["b", "c", "a"], 0)


@pytest.mark.parametrize("size", [16, 64, 1000])
def test_a_request_has_as_many_readers_in_any_fleet_and_gains_more_as_it_waits(size):
    ids, dice = [str(number) for number in range(100)], random.Random(0)
    fleet = [ReadingList(dice) for _ in range(size)]
    for unread in fleet:
        unread.add(ids, 0.0, size)

    def readers(now):
        return sum(len(drain(unread, now)) for unread in fleet) / len(ids)

    assert readers(0.0) == pytest.approx(READERS, abs=1)
    assert readers(4.0) == pytest.approx(4, abs=1)
    assert readers(math.inf) == pytest.approx(size - READERS - 4, abs=1)
