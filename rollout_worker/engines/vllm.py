"""vLLM, driven one step at a time through an engine core in this process."""

import dataclasses
import os
import tempfile
from typing import Any

# A core in its own process runs ahead of `step`, so a swap would race it. It also starts slower.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
# This process has threads, which a fork for tensor parallelism would not survive.
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
# Socket paths stop at 107 bytes. This is a short name for a TMPDIR of any length.
os.environ.setdefault(
    "VLLM_RPC_BASE_PATH", f"/proc/{os.getpid()}/fd/{os.open(tempfile.gettempdir(), os.O_RDONLY)}"
)

import vllm
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind

from rollout_spool.errors import SetupError
from rollout_spool.request import suggest
from rollout_spool.settings import WorkerSettings
from rollout_worker.engines.base import Engine, Model, Sample, Sequence
from rollout_worker.engines.inspection import require_transformers_5

# Arguments that would make vLLM compute with other weights than those a result names.
_FORBIDDEN_ARGS = {"model", "tokenizer", "hf_config_path", "model_weights", "load_format"}


class VllmEngine(Engine):
    name = "vllm"
    version = vllm.__version__

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings)
        require_transformers_5()
        if not current_platform.device_type:
            raise SetupError(
                "vLLM finds no device that it supports; on a CPU use the transformers engine"
            )
        self._args = _engine_args(settings)
        self._llm: Any = None

    def load(self, model: Model) -> None:
        if self._llm is None:
            self._llm = LLMEngine.from_engine_args(EngineArgs(model=model.folder, **self._args))
            self.dtype = str(self._llm.model_config.dtype).removeprefix("torch.")
            self.max_model_len = self._llm.model_config.max_model_len
            if current_platform.is_cpu():
                # A reload leaves experts unpacked for kernels that read them as packed. And a
                # compiled graph may hold on to the packed weights that it was traced with.
                config = self._llm.model_config
                self.swaps_in_place = config.enforce_eager and not config.is_moe
            return
        self._llm.collective_rpc("swap_weights", args=(model.folder,))
        # The prefix cache survives a reload, with keys and values from the old weights.
        if not self._llm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM would not clear its prefix cache")

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            prompt = {"type": "token", "prompt_token_ids": sequence.prompt}
            self._llm.add_request(str(sequence.id), prompt, _sampling_params(sequence))

    def step(self) -> list[Sample]:
        return [_sample(output) for output in self._llm.step() if output.finished]

    def abort(self, ids: list[int]) -> None:
        self._llm.abort_request([str(sequence_id) for sequence_id in ids])

    def health(self) -> None:
        if self._llm is not None:
            self._llm.collective_rpc("check_health", timeout=60)

    def close(self) -> None:
        if self._llm is not None:
            self._llm.engine_core.shutdown()


def _engine_args(settings: WorkerSettings) -> dict[str, Any]:
    fixed: dict[str, Any] = {
        "tensor_parallel_size": settings.tp,
        "gpu_memory_utilization": settings.gpu_mem_util,
        "dtype": settings.dtype,
        "max_model_len": settings.max_model_len,
        "trust_remote_code": settings.trust_remote_code,
        "logprobs_mode": "processed_logprobs",  # the default ignores temperature and top_p
        "generation_config": "vllm",
        "skip_tokenizer_init": True,
        "worker_extension_cls": "rollout_worker.engines.vllm_worker.Extension",
    }
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    for name in settings.engine_args:
        if name in fixed or name in _FORBIDDEN_ARGS:
            raise SetupError(f"engine_args cannot set {name!r}: the worker sets it")
        if name not in known:
            raise SetupError(f"vLLM has no engine argument {name!r}; {suggest(name, known)}")
    defaults = {
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "enforce_eager": current_platform.is_cpu(),
    }
    return defaults | settings.engine_args | fixed


def _sampling_params(sequence: Sequence) -> Any:
    return SamplingParams(
        max_tokens=sequence.max_tokens,
        seed=sequence.seed,
        temperature=sequence.sampling.temperature,
        top_p=sequence.sampling.top_p,
        ignore_eos=True,  # vLLM's own EOS ids are those of the first checkpoint it saw
        stop_token_ids=sorted(sequence.stop_ids),
        logprobs=0,
        flat_logprobs=True,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        skip_clone=True,
    )


def _sample(output: Any) -> Sample:
    completion = output.outputs[0]
    token_ids, flat = list(completion.token_ids), completion.logprobs
    if completion.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a sequence with {completion.finish_reason!r}")
    # Each position lists the sampled token first.
    if [flat.token_ids[start] for start in flat.start_indices] != token_ids:
        raise RuntimeError("vLLM's logprobs do not line up with its tokens")
    logprobs = [flat.logprobs[start] for start in flat.start_indices]
    return Sample(int(output.request_id), token_ids, logprobs, completion.finish_reason)
