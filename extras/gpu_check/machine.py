"""What the checks run on."""

import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from extras.benchmarks import rivals

_ASK_VLLM = """
import importlib.util
if importlib.util.find_spec("vllm"):
    import vllm
    print(vllm.__version__)
else:
    print("absent")
"""


@dataclass(frozen=True)
class Machine:
    python: str  # the vLLM engine's
    out: Path
    scratch: Path
    checkpoints: tuple[Path, Path]  # of one shape, and with nothing in common
    small: bool

    @property
    def on_gpu(self) -> bool:
        return not rivals.ON_CPU

    @property
    def dtype(self) -> str:
        if not self.on_gpu:
            return "float32"
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"

    def settings(self, engine: str) -> dict[str, Any]:
        """A worker's. The transformers engine runs in this Python."""
        settings = {"engine": engine, "dtype": self.dtype, "max_model_len": rivals.CONTEXT}
        for_vllm = {"python": self.python, "gpu_mem_util": rivals.MEMORY_SHARE}
        return settings | (for_vllm if engine == "vllm" else {})

    def describe(self) -> dict[str, str]:
        device = f"none; {platform.machine()} CPU"
        if self.on_gpu:
            card = torch.cuda.get_device_properties(0)
            device = f"{card.name}, {card.total_memory / 1e9:.0f} GB"
        shape = "two small layers" if self.small else "the shape of Qwen3-0.6B"
        return {
            "GPU": device,
            "trainer": f"torch {torch.__version__}, transformers {transformers.__version__}",
            "model": f"random weights in {shape}, computed in {self.dtype}",
        }


def vllm_version(python: str) -> str | None:
    """None if it is not installed. One that is installed but broken raises."""
    answer = subprocess.check_output([python, "-P", "-c", _ASK_VLLM], text=True).split()[-1]
    return None if answer == "absent" else answer
