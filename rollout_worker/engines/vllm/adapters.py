"""The adapters that vLLM holds, one in each of the worker's slots."""

from typing import Any

from vllm.lora.request import LoRARequest

from rollout_spool.errors import WeightsError
from rollout_worker.model import Adapter


class Adapters:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self.requests: dict[int, Any] = {}  # by slot; one that holds the base has none

    def put(self, slot: int, adapter: Adapter | None) -> None:
        """The old one goes first, so that vLLM's last place stays empty. See `with_lora_args`."""
        lora_id = slot + 1  # running sequences name theirs, so it stays while the folder changes
        if self.requests.pop(slot, None):
            self._llm.remove_lora(lora_id)
        if adapter is None:
            return
        self.requests[slot] = LoRARequest(f"slot-{slot}", lora_id, adapter.folder)
        if not self._llm.add_lora(self.requests[slot]):
            raise RuntimeError("vLLM would not load the adapter")
        if skipped := self._llm.collective_rpc("unapplied_lora", args=(lora_id,))[0]:
            raise WeightsError(
                f"vLLM cannot apply an adapter to {skipped[0]}; leave that layer out of "
                "`target_modules`"
            )

    def clear(self) -> None:
        for slot in list(self.requests):
            self.put(slot, None)
