"""vLLM, driven one step at a time through an engine core in this process."""

import dataclasses
import os
import re
import sys
from typing import Any, get_args

from rollout_spool.launch.environment import scratch_folder

# A core in its own process runs ahead of `step`, so a swap would race it. It also starts slower.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
# This process has threads, which a fork for tensor parallelism would not survive.
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
# Socket paths stop at 107 bytes. This is a short name for a TMPDIR of any length.
os.environ.setdefault(
    "VLLM_RPC_BASE_PATH",
    f"/proc/{os.getpid()}/fd/{os.open(scratch_folder('sockets-'), os.O_RDONLY)}",
)

import vllm
from vllm import EngineArgs, LLMEngine
from vllm.config.lora import MaxLoRARanks
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from rollout_spool.errors import RequestError, SetupError
from rollout_spool.launch.settings import WorkerSettings
from rollout_spool.request import MAX_TOP_LOGPROBS, suggest
from rollout_worker.engines.base import Engine, Sample, Sequence
from rollout_worker.engines.vllm.convert import read_output, sampling_params, stop_string_end
from rollout_worker.engines.vllm.model_args import reloads_in_place, with_model_args
from rollout_worker.model import Adapter, Model
from rollout_worker.runner.checkpoints.inspect import require_transformers_5

_RUN, _CHECKED = ("0.26", "0.32"), ("0.35",)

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
        if (release := ".".join(self.version.split(".")[:2])) not in _RUN + _CHECKED:
            print(
                f"WARNING: vLLM {release} is untested here ({' and '.join(_RUN)} were run, "
                f"{' and '.join(_CHECKED)} only checked); run `rollout-spool doctor --model` first",
                file=sys.stderr,
            )
        self._args = engine_args(settings)
        self._llm: Any = None
        self._lora: Any = None
        self._vocabulary_id = ""
        self._checked: dict[int, int] = {}  # tokens searched for stop strings, by sequence
        self._sequences: dict[int, Sequence] = {}

    def can_swap_to(self, model: Model, *, same_base: bool) -> bool:
        config, lora = self._llm.model_config, self._llm.vllm_config.lora_config
        if model.vocabulary_id != self._vocabulary_id:  # grammars are compiled against the first
            return False
        if self._sequences and bool(model.adapter) != bool(self._lora):
            return False  # each sequence is bound to having an adapter, or to having none
        if model.adapter:
            return bool(same_base and lora and model.adapter.rank <= lora.max_lora_rank)
        if same_base or lora:  # a reload beneath LoRA layers is untested
            return same_base
        return reloads_in_place(config)

    def load(self, model: Model, *, same_base: bool) -> None:
        if self._llm is None:
            arguments = with_model_args(lora_args(model.adapter) | self._args, model)
            if _reloads_directly(model, arguments):
                os.environ.setdefault("VLLM_RELOAD_MODE", "direct")
            self._llm = LLMEngine.from_engine_args(EngineArgs(**arguments))
            self._llm.collective_rpc("unwrap_head")
            self._vocabulary_id = model.vocabulary_id
            self.dtype = str(self._llm.model_config.dtype).removeprefix("torch.")
            self.max_model_len = self._llm.model_config.max_model_len
        elif not same_base:
            self._llm.collective_rpc("swap_weights", args=(model.folder,))
        # The prefix cache survives a reload, with keys and values from the old weights. So do
        # those of running sequences, which this makes vLLM compute again.
        if not self._llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise RuntimeError("vLLM would not clear its prefix cache")
        self._set_adapter(model.adapter)

    def _set_adapter(self, adapter: Adapter | None) -> None:
        if self._lora:
            self._llm.remove_lora(self._lora.lora_int_id)
        # Always the one id, since running sequences name theirs. The folder changes under it.
        self._lora = adapter and LoRARequest("policy", 1, adapter.folder)
        if self._lora and not self._llm.add_lora(self._lora):
            raise RuntimeError("vLLM would not load the adapter")

    def progress(self) -> dict[int, int]:
        states = self._llm.output_processor.request_states.values()  # no public call has this
        return {int(s.external_req_id): s.detokenizer.num_output_tokens() for s in states}

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.sampling.return_kept_ids and not self._args.get("return_sampling_mask"):
                raise RequestError(
                    "on vLLM, `return_kept_ids` needs a GPU, `top_k`, and a worker with "
                    "return_sampling_mask in its engine_args",
                    "unsupported",
                )
            prompt = {"type": "token", "prompt_token_ids": sequence.prompt}
            try:
                params = sampling_params(sequence)
                self._llm.add_request(str(sequence.id), prompt, params, lora_request=self._lora)
            except (ValueError, VLLMValidationError) as error:
                raise RequestError(f"vLLM refuses these options: {error}") from error
            self._sequences[sequence.id] = sequence

    def step(self) -> list[Sample]:
        samples = []
        for output in self._llm.step():
            sequence = self._sequences[int(output.request_id)]
            stopped_at = stop_string_end(output, sequence, self._checked.pop(sequence.id, 0))
            if output.finished or stopped_at:
                samples.append(read_output(output, sequence, stopped_at))
                del self._sequences[sequence.id]
                if not output.finished:
                    self.abort([sequence.id])
            else:
                self._checked[sequence.id] = len(output.outputs[0].token_ids)
        return samples

    def abort(self, ids: list[int]) -> None:
        self._llm.abort_request([str(sequence_id) for sequence_id in ids])
        for sequence_id in ids:
            self._sequences.pop(sequence_id, None)
            self._checked.pop(sequence_id, None)

    def sleep(self) -> bool:
        in_place = bool(
            self._llm and self._args.get("enable_sleep_mode") and not current_platform.is_cpu()
        )
        if in_place:
            self._llm.sleep(level=1)  # the weights move to host memory
        return in_place

    def wake(self) -> None:
        self._llm.wake_up()

    def health(self) -> None:
        if self._llm is not None:
            self._llm.collective_rpc("check_health", timeout=60)

    def close(self) -> None:
        if self._llm is not None:
            self._llm.engine_core.shutdown()


def engine_args(settings: WorkerSettings) -> dict[str, Any]:
    fixed: dict[str, Any] = {
        "tensor_parallel_size": settings.tp,
        "gpu_memory_utilization": settings.gpu_mem_util,
        "dtype": settings.dtype,
        "max_model_len": settings.max_model_len,
        "trust_remote_code": settings.trust_remote_code,
        "logprobs_mode": "raw_logprobs" if settings.logprobs == "raw" else "processed_logprobs",
        "max_logprobs": MAX_TOP_LOGPROBS,
        "generation_config": "vllm",
        "worker_extension_cls": "rollout_worker.engines.vllm.worker_extension.Extension",
    }
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    for name in settings.engine_args:
        if name in fixed or name in _FORBIDDEN_ARGS:
            raise SetupError(f"engine_args cannot set {name!r}: the worker sets it")
        if name not in known:
            raise SetupError(f"vLLM has no engine argument {name!r}; {suggest(name, known)}")
    defaults = {"disable_log_stats": True, "use_tqdm_on_load": False}
    if current_platform.is_cpu():
        # Compiling takes minutes there. And a seeded sequence whose prefill is cut in two crashes
        # the backend, which tries to rewind a generator as only CUDA's can be.
        defaults |= {"enforce_eager": True, "enable_chunked_prefill": False}
    return defaults | settings.engine_args | fixed


def lora_args(adapter: Adapter | None) -> dict[str, Any]:
    if adapter is None:
        return {}
    fitting = [rank for rank in get_args(MaxLoRARanks) if rank >= max(adapter.rank, 8)]
    return {"enable_lora": True, "max_lora_rank": min(fitting, default=adapter.rank)}


def _reloads_directly(model: Model, arguments: dict[str, Any]) -> bool:
    """Newer releases can write weights straight into place on a GPU, but not in every set-up."""
    with open(os.path.join(model.folder, "config.json"), "rb") as config:
        quantized = b'"quantization_config"' in config.read()
    unusual = any(re.search("lora|quantiz|offload|speculative", name) for name in arguments)
    known = hasattr(vllm.envs, "VLLM_RELOAD_MODE")
    return known and current_platform.is_cuda() and not (quantized or unusual)
