"""All that we do to vLLM's scheduler, which is private. Written for vLLM 0.32.

Its public calls can only drop the keys and values of every sequence at once. A swap of one adapter,
or under a sequence that keeps its own, must spare the rest. tests/worker/vllm_surface.py checks
that these names exist, and the contract suite that they do what is said here.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus


class Scheduling:
    """Requests are named by the ids that `add_request` returned."""

    def __init__(self, llm: Any) -> None:
        self._core = llm.engine_core.engine_core
        self._scheduler = self._core.scheduler

    @property
    def in_flight(self) -> bool:
        """With async scheduling, a step has been launched whose tokens have not come back."""
        return bool(self._core.batch_queue)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Steps deliver what is in flight, and launch nothing."""
        self._scheduler.set_pause_state(PauseState.PAUSED_ALL)
        try:
            yield
        finally:
            self._scheduler.set_pause_state(PauseState.UNPAUSED)

    def is_decoding(self, request_id: str) -> bool:
        """Whether the cache holds all of its tokens but the one that it drew last."""
        request = self._scheduler.requests[request_id]
        return request.status == RequestStatus.RUNNING and not request.is_prefill_chunk

    def read_again(self, request_ids: list[str], lora_request: Any, salt: str) -> None:
        """Drop their keys and values, and file the new ones in the cache under this salt.

        It replaces the end of their `cache_salt`, from the `#` on. No step may be in flight.
        """
        scheduler, chosen = self._scheduler, set(request_ids)
        running = [request for request in scheduler.running if request.request_id in chosen]
        scheduler.running[:] = [r for r in scheduler.running if r.request_id not in chosen]
        for request in reversed(running):  # each goes to the front of the queue
            scheduler._preempt_request(request, time.monotonic())
        scheduler.prev_step_scheduled_req_ids -= chosen  # or the V1 runner would keep their rows
        for request in map(scheduler.requests.__getitem__, request_ids):
            request.lora_request = lora_request
            request.cache_salt = request.cache_salt.rpartition("#")[0] + salt
            request.block_hashes = []
            request.update_block_hashes()

    def put_first(self, request_id: str) -> None:
        request = self._scheduler.requests[request_id]
        self._scheduler.waiting.remove_request(request)
        self._scheduler.waiting.prepend_request(request)
