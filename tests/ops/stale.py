"""Real engines, each with one planted fault that the doctor must find."""

from rollout_worker.engines.transformers import TransformersEngine


class StaleHead(TransformersEngine):
    """Swaps the body and keeps the first output head, as vLLM's reload did with a tied one."""

    head = None

    def load(self, model):
        super().load(model)
        self.head = self._model.lm_head = self.head or self._model.lm_head
