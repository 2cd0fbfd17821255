"""An agent worker's loop, one step at a time."""

import errno
from unittest import mock

import pytest

from rollout_client.agent_worker.worker import AgentWorker
from rollout_spool.queue import claims, orders
from rollout_spool.queue.orders import OrderRecord, StoredError
from tests.support.agent_workers import PLAY
from tests.support.harness import plant_worker


def test_trouble_with_the_spool_does_not_cost_a_failed_rollout_its_second_opinion(site):
    worker, queue = AgentWorker(site.spool, PLAY, 1, 20), orders.queue_of(site.spool, PLAY)
    plant_worker(queue, "peer")
    for name in "peer", worker.worker_id:
        (queue.claimed / name).make()
    queue.put(queue.requests, queue.file_name("order"), b"")
    record = OrderRecord("order", failure=StoredError("agent_failed", "the sandbox is down"))
    worker._ended.append((claims.claim(queue, "order", worker.worker_id), record, True))
    trouble = OSError(errno.EIO, "Input/output error")
    with mock.patch.object(claims, "hand_over", side_effect=trouble), pytest.raises(OSError):
        worker._settle()
    worker._settle()
    assert [file.request_id for file in claims.held_by(queue, "peer")] == ["order"]
