"""The code that runs inside vLLM's workers, one for each tensor parallel rank."""

from typing import Any

from vllm.lora.layers import LogitsProcessorWithLoRA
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

    def unwrap_head(self: Any) -> None:
        """Take LoRA off the output head, which no adapter that we accept touches.

        With it on, scoring a prompt crashes the CPU backend whenever another sequence is running.
        """
        for module in list(self.get_model().modules()):
            for name, child in module.named_children():
                if isinstance(child, LogitsProcessorWithLoRA):
                    setattr(module, name, child.base_layer)
