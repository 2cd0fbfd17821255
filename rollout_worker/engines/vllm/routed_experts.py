"""Routed experts for the sequences that ask for them.

vLLM's `enable_return_routed_experts` records every token of every request, needs the V2 runner and
the prefix cache, and asserts that no step is in flight at a swap. So it stays off. Instead, a table
on the host has a row of experts for each slot of the KV cache, which makes a hit in the prefix
cache a hit in the table. Sequences that ask share cached prefixes only with each other, since the
others fill no rows. The scheduler is private to vLLM, so `surface.py` lists what is used.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollout_spool.errors import RequestError
from rollout_worker.engines import routing
from rollout_worker.engines.base import Sample, Sequence


@dataclass(slots=True)
class _Route:
    """A sequence's rows so far. It gains them with each token that it draws."""

    sequence: Sequence
    request_id: str
    rows: int = 0
    content: bytearray = field(default_factory=bytearray)


@dataclass(slots=True)
class _Scheduled:
    """A sequence in one step. Its blocks may be another's by the time that the step is over."""

    route: _Route
    request: Any
    first: int  # the position whose slot is `slots[0]`
    start: int  # the first position that this step reads, if no draft before it is rejected
    slots: list[int]


class RoutedExperts:
    """It touches nothing in vLLM until a sequence asks."""

    def __init__(self, llm: Any, *, is_v2: bool) -> None:
        self._llm, self._is_v2 = llm, is_v2
        self._routes: dict[int, _Route] = {}
        self._in_flight: deque[tuple[Any, list[_Scheduled]]] = deque()
        self._blocks: Any = None  # vLLM's manager of the layers that keep every token
        self._table: Any = None  # [slot, layer, k]

    def prepare(self, prompt: dict[str, Any]) -> None:
        """Call with vLLM's prompt for a sequence that asks, before it is added."""
        if self._blocks is None:
            self._start()
        prompt["cache_salt"] = f"routed experts {prompt.get('cache_salt', '')}"

    def _start(self) -> None:
        if reason := self._llm.collective_rpc("why_no_routed_experts")[0]:
            raise RequestError(reason, "unsupported")
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        scheduler = self._llm.engine_core.engine_core.scheduler
        if scheduler.scheduler_config.async_scheduling and not self._is_v2:
            raise RequestError(
                "on vLLM's V1 model runner, `return_routed_experts` needs "
                "engine_args={'async_scheduling': False}",
                "unsupported",
            )
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._blocks = next((m for m in managers if type(m) is FullAttentionManager), None)
        if self._blocks is None:
            raise RequestError(
                "on vLLM, `return_routed_experts` needs a model with a layer of full attention; "
                "use the transformers engine",
                "unsupported",
            )
        if self._is_v2:
            self._llm.collective_rpc("send_routed_experts")
        self._watch(scheduler)

    def add(self, sequence: Sequence, request_id: str) -> None:
        self._routes[sequence.id] = _Route(sequence, request_id)

    def finish(self, samples: list[Sample]) -> None:
        for sample in samples if self._routes else ():
            if (route := self._routes.get(sample.id)) and not sample.error:
                rows = np.frombuffer(route.content, self._table.dtype)
                rows = rows.reshape(route.rows, *self._table.shape[1:])
                tokens = len(route.sequence.prompt)
                if route.sequence.score_from is None:
                    tokens += len(sample.token_ids)
                # vLLM draws a token after scoring, and may accept drafts past a stop string.
                sample.routed_experts = routing.checked(rows[: tokens - 1], tokens)

    def forget(self, ids: list[int]) -> None:
        for key in ids if self._routes else ():
            self._routes.pop(key, None)

    def _watch(self, scheduler: Any) -> None:
        schedule, update_from_output = scheduler.schedule, scheduler.update_from_output

        def schedule_and_note(*arguments: Any, **options: Any) -> Any:
            step = schedule(*arguments, **options)
            if scheduled := self._scheduled(step, scheduler.requests):
                step.aux_output_connector_metadata = step.total_num_scheduled_tokens
                self._in_flight.append((step, scheduled))
            return step

        def update_and_record(step: Any, output: Any) -> Any:
            if not (self._in_flight and self._in_flight[0][0] is step):
                return update_from_output(step, output)
            _, scheduled = self._in_flight.popleft()
            for each in scheduled:  # by now it is known which of the earlier drafts were accepted
                each.start = min(each.start, each.request.num_tokens - 1)
            updates = update_from_output(step, output)
            self._record(step, scheduled, output)
            return updates

        scheduler.schedule, scheduler.update_from_output = schedule_and_note, update_and_record

    def _scheduled(self, step: Any, requests: dict[str, Any]) -> list[_Scheduled]:
        scheduled, size = [], self._blocks.block_size
        for route in self._routes.values():
            if count := step.num_scheduled_tokens.get(route.request_id):
                request = requests[route.request_id]
                blocks = self._blocks.req_to_blocks[route.request_id]
                end = request.num_computed_tokens
                start = first = end - count
                if end >= request.num_tokens:  # it draws a token, and takes the rows that it lacks
                    first = min(start, route.rows)
                end = min(end, len(blocks) * size)  # drafts may be counted past the context's end
                slots = [blocks[at // size].block_id * size + at % size for at in range(first, end)]
                scheduled.append(_Scheduled(route, request, first, start, slots))
        return scheduled

    def _record(self, step: Any, scheduled: list[_Scheduled], output: Any) -> None:
        rows, size = output.aux_output_connector_output, self._blocks.block_size
        if not self._is_v2:  # the step is over, and the next has not begun
            tokens = step.total_num_scheduled_tokens
            rows = self._llm.collective_rpc("read_routed_experts", args=(tokens,))[0]
        if self._table is None:
            slots = self._blocks.block_pool.num_gpu_blocks * size
            self._table = np.zeros((slots, *rows.shape[1:]), rows.dtype)
        by_block = self._table.reshape(-1, size, *rows.shape[1:])
        for source, copy in step.kv_cache_block_copies or ():  # after a hit that ends in a block
            by_block[copy] = by_block[source]
        counts = [step.num_scheduled_tokens[request_id] for request_id in output.req_ids]
        ends = dict(zip(output.req_ids, itertools.accumulate(counts), strict=True))
        for each in scheduled:
            request_id, skipped = each.route.request_id, each.start - each.first
            count, end = step.num_scheduled_tokens[request_id], ends[request_id]
            slots = each.slots[skipped : skipped + count]
            self._table[slots] = rows[end - count :][: len(slots)]
        for each in scheduled:  # only now, since one may have hit a prefix that another just read
            route, due = each.route, each.request.num_tokens - 1
            if each.request.num_output_tokens and due > route.rows:
                slots = each.slots[route.rows - each.first : due - each.first]
                route.content += self._table[slots].tobytes()
                route.rows += len(slots)
