"""The vLLM engine on the code path that a GPU takes, run on a CPU.

On CUDA, vLLM defaults to its V2 model runner with async scheduling. That runner prepares its inputs
and samples in Triton kernels, which Triton's interpreter can run on a CPU. Attention, LoRA and the
top-k and top-p filter remain the CPU's, and there are no CUDA graphs. Written for vLLM 0.32.
"""

import os

os.environ |= {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}

import triton.backends

# vLLM's CPU build turns Triton off unless it has a CPU backend. The interpreter uses no backend.
triton.backends.backends["cpu"] = triton.backends.backends["nvidia"]

from rollout_worker.engines.vllm.engine import VllmEngine  # noqa: E402

__all__ = ["VllmEngine"]


def keep_async_scheduling():
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def check_and_update_config(config):
        chosen = config.scheduler_config.async_scheduling
        update(config)  # which turns it off
        config.scheduler_config.async_scheduling = chosen

    CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)


def filter_in_pytorch():
    """The Triton filter asks the device for its number of multiprocessors."""
    from vllm.v1.sample.ops import topk_topp_sampler as sampler

    sampler.apply_top_k_top_p_triton = sampler.apply_top_k_top_p_pytorch


keep_async_scheduling()
filter_in_pytorch()
