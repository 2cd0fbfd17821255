"""The code that runs inside vLLM's workers, one for each tensor parallel rank."""

from typing import Any

from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)


class Extension:
    """Mixed into vLLM's worker class, so that calling it needs no pickle."""

    def swap_weights(self: Any, folder: str) -> None:
        self.reload_weights(weights_path=folder)
        # On CPU an output head computes with a packed copy of its weight. A tied head has no
        # tensor of its own in the checkpoint, so the reload leaves that copy as it was.
        for module in self.get_model().modules():
            if isinstance(module, VocabParallelEmbedding) and isinstance(
                module.quant_method, UnquantizedEmbeddingMethod
            ):
                module.quant_method.process_weights_after_loading(module)
