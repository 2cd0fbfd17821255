"""The embedded engine: continuous batching over a plain transformers model."""

import itertools
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import torch
import transformers
from transformers import AutoConfig

from rollout_spool.checkpoints.architecture import for_inference, model_class
from rollout_spool.errors import RequestError, SetupError, WeightsError
from rollout_spool.launch.settings import WorkerSettings
from rollout_spool.records.request import Sampling
from rollout_worker.checkpoints.context import Limit, scaling_limits
from rollout_worker.checkpoints.inspect import require_transformers_5
from rollout_worker.checkpoints.overrides import override
from rollout_worker.engines import routing
from rollout_worker.engines.base import Engine, PromptImage, Sample, Sequence
from rollout_worker.engines.transformers import images, lora, routed_experts
from rollout_worker.engines.transformers.kv_batch import KvBatch, padding_of
from rollout_worker.engines.transformers.sampler import SampleRow, advance, likeliest
from rollout_worker.model import Model

_PREFILL_TOKENS = 2048  # in one forward pass, padding included, unless one prompt is longer
_NO_GRAMMARS = "`json_schema` and `regex` need the vllm engine; this worker runs transformers"


class _Args(msgspec.Struct, forbid_unknown_fields=True):
    device: str | None = None
    max_batch_size: Annotated[int, msgspec.Meta(ge=1)] = 128
    attn_implementation: str | None = None
    hf_overrides: dict[str, Any] | None = None  # inspection hands them on, in the model


@dataclass
class _DecodeBatch:
    kv: KvBatch
    rows: list[SampleRow]
    slot: int

    def keep(self, indices: list[int]) -> None:
        if 0 < len(indices) < len(self.rows):
            self.kv.keep(indices)
        self.rows = [self.rows[index] for index in indices]


class TransformersEngine(Engine):
    name = "transformers"
    version = transformers.__version__
    can_keep_kv = checks_decoding = True

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings)
        require_transformers_5()
        if settings.tp != 1:
            raise SetupError("the transformers engine has no tensor parallelism; use vllm")
        try:
            self._args = msgspec.convert(settings.engine_args, _Args)
        except msgspec.ValidationError as error:
            known = ", ".join(_Args.__struct_fields__)
            raise SetupError(f"bad engine_args: {error}; this engine takes {known}") from None
        self.max_sequences = self._args.max_batch_size
        self.max_adapters = settings.max_adapters
        self._device = torch.device(self._args.device or _best_device(bool(settings.gpus)))
        transformers.logging.disable_progress_bar()
        self._model: Any = None
        self._adapters = lora.LoraSlots()
        self._to_score: deque[Sequence] = deque()
        self._waiting: deque[SampleRow] = deque()
        self._batches: list[
            _DecodeBatch
        ] = []  # one for each slot, if the model's cache can be padded

    def unsupported(self) -> dict[str, str]:
        return dict.fromkeys(("json_schema", "regex"), _NO_GRAMMARS)

    def can_resume(self, sampling: Sampling) -> bool:
        return routing.can_resume(sampling)

    def why_no_images(self, model: Model) -> str | None:
        return None if model.vision else model.why_no_vision

    def prepare_images(self, model: Model, prompt: list[int], found: list[PromptImage]) -> object:
        assert model.vision
        return images.Images(model.vision.tensors([image.pixels for image in found]), found[-1].end)

    def load(self, model: Model, *, same_base: bool) -> None:
        self._adapters.clear()
        self._drop_keys_and_values(0)  # first, to make room for the weights
        if not same_base:
            self._load_base(model)
        self._adapters.put(0, self._model, model.adapter)

    def load_slot(self, slot: int, model: Model) -> None:
        self._drop_keys_and_values(slot)
        self._adapters.put(slot, self._model, model.adapter)

    @torch.inference_mode()
    def _drop_keys_and_values(self, slot: int) -> None:
        """The slot's rows go back to be read again, but for those that asked to keep theirs."""
        for batch in reversed(self._batches):
            if batch.slot == slot:
                keeps = [row.sequence.sampling.keep_kv for row in batch.rows]
                stale = [row for row, kept in zip(batch.rows, keeps, strict=True) if not kept]
                self._waiting.extendleft(reversed(stale))
                batch.keep([at for at, kept in enumerate(keeps) if kept])
        self._batches = [batch for batch in self._batches if batch.rows]

    def progress(self) -> dict[int, int]:
        return {row.sequence.id: len(row.sample.token_ids) for row in (*self._waiting, *self._rows)}

    def unfinished(self, known: Mapping[int, int]) -> list[Sample]:
        samples = (row.sample for row in (*self._waiting, *self._rows))
        return [sample.after(known[sample.id]) for sample in samples if sample.id in known]

    def _load_base(self, model: Model) -> None:
        self._model = None  # never two copies in memory
        trusted = self.settings.trust_remote_code
        config = AutoConfig.from_pretrained(model.folder, trust_remote_code=trusted)
        override(config, model.hf_overrides)
        if getattr(text := config.get_text_config(), "output_router_logits", False):
            text.output_router_logits = False  # the loss that it adds fails on a cached batch
        loaded, report = model_class(config).from_pretrained(
            model.folder,
            config=config,
            dtype=self.settings.dtype,
            attn_implementation=self._args.attn_implementation,
            trust_remote_code=trusted,
            use_safetensors=True,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise WeightsError(f"{model.folder} lacks {sorted(report['missing_keys'])[:3]}")
        self._padding = padding_of(loaded)
        if self._device.type == "cpu":
            # The tensors map the checkpoint file, and would change if it were overwritten.
            for tensor in itertools.chain(loaded.parameters(), loaded.buffers()):
                tensor.data = tensor.data.clone()
        self._model = for_inference(loaded.to(self._device))
        self.dtype = str(loaded.dtype).removeprefix("torch.")
        self.max_model_len = _context_length(loaded.config, self.settings.max_model_len)

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.sampling.json_schema is not None or sequence.sampling.regex is not None:
                raise RequestError(_NO_GRAMMARS, "unsupported")
            if sequence.sampling.return_routed_experts:
                routed_experts.require_experts(self._model)
            if sequence.score_from is None:
                self._waiting.append(SampleRow(sequence))
            elif sequence.urgent:
                self._to_score.appendleft(sequence)
            else:
                self._to_score.append(sequence)

    @torch.inference_mode()
    def step(self) -> list[Sample]:
        if self._to_score:
            self._adapters.active = self._to_score[0].slot
            return [routed_experts.scored(_score, self._model, self._to_score.popleft())]
        if groups := self._admit():
            return self._prefill(groups)
        finished = []
        for batch in self._batches:
            self._adapters.active = batch.slot
            tokens = [row.sample.token_ids[-1] for row in batch.rows]
            with routed_experts.recording(self._model, [[row] for row in batch.rows]):
                logits = batch.kv.decode(self._model, tokens)
            going, ended = self._advance(batch.rows, logits)
            batch.keep(going)
            finished += ended
        self._batches = [batch for batch in self._batches if batch.rows]
        return finished

    def _prefill(self, groups: list[list[SampleRow]]) -> list[Sample]:
        self._adapters.active = slot = groups[0][0].sequence.slot
        contexts = [group[0].context for group in groups]
        with routed_experts.recording(self._model, groups):
            if pictures := groups[0][0].sequence.images:
                kv, logits = KvBatch.prefill_with_images(self._model, contexts[0], pictures)
            else:
                kv, logits = KvBatch.prefill(self._model, contexts)
        sources = [index for index, group in enumerate(groups) for _ in group]
        rows = list(itertools.chain(*groups))
        going, finished = self._advance(rows, logits[sources])
        if going:
            kv.keep([sources[index] for index in going])
            rows = [rows[index] for index in going]
            for batch in self._batches:
                if batch.slot == slot and (self._padding.in_cache or batch.kv.width == kv.width):
                    batch.kv, batch.rows = batch.kv.joined(kv), batch.rows + rows
                    break
            else:
                self._batches.append(_DecodeBatch(kv, rows, slot))
        return finished

    @torch.inference_mode()
    def abort(self, ids: list[int]) -> None:
        gone = set(ids)
        self._to_score = deque(sequence for sequence in self._to_score if sequence.id not in gone)
        self._waiting = deque(row for row in self._waiting if row.sequence.id not in gone)
        for batch in self._batches:
            batch.keep([at for at, row in enumerate(batch.rows) if row.sequence.id not in gone])
        self._batches = [batch for batch in self._batches if batch.rows]

    def sleep(self) -> bool:
        if self._model is None:
            return False
        self._model.to("cpu")  # an adapter's few megabytes stay
        if self._device.type != "cpu":
            torch.get_device_module(self._device).empty_cache()
        return True

    def wake(self) -> None:
        self._model.to(self._device)

    def _advance(
        self, rows: list[SampleRow], logits: torch.Tensor
    ) -> tuple[list[int], list[Sample]]:
        """Returns the rows that go on, and the samples that ended."""
        ended = advance(rows, logits, raw=self.settings.logprobs == "raw")
        going = [index for index, over in enumerate(ended) if not over]
        return going, [routed_experts.finished(row) for row in itertools.compress(rows, ended)]

    @property
    def _rows(self) -> list[SampleRow]:
        return [row for batch in self._batches for row in batch.rows]

    def _admit(self) -> list[list[SampleRow]]:
        """Take waiting rows that fit, in groups that share one prompt and so one prefill."""
        groups: list[list[SampleRow]] = []
        room, longest = self._args.max_batch_size - len(self._rows), 0
        while self._waiting:
            prompt, pictures = self._waiting[0].context, self._waiting[0].sequence.images
            if groups and (pictures or groups[0][0].sequence.images):  # these are read alone
                break
            slot = self._waiting[0].sequence.slot
            if groups and slot != groups[0][0].sequence.slot:
                break
            group: list[SampleRow] = []
            for row in itertools.islice(self._waiting, self._args.max_batch_size):
                alike = row.sequence.images is pictures and row.sequence.slot == slot
                if not alike or row.context != prompt:
                    break
                group.append(row)
            if groups and len(prompt) != longest and not self._padding.in_prompts:
                break
            longest = max(longest, len(prompt))
            if len(group) > room or (groups and longest * (len(groups) + 1) > _PREFILL_TOKENS):
                break
            groups.append([self._waiting.popleft() for _ in group])
            room -= len(group)
        return groups


def _score(model: Any, sequence: Sequence) -> Sample:
    token_ids = sequence.prompt[sequence.score_from :]
    with images.forward_arguments(model, sequence.prompt[:-1], sequence.images) as arguments:
        logits = model(**arguments, use_cache=False, logits_to_keep=len(token_ids)).logits
    logprobs = logits[0, -len(token_ids) :].float().log_softmax(1)
    chosen = logprobs[range(len(token_ids)), token_ids].tolist()
    top = likeliest(logprobs, count) if (count := sequence.sampling.top_logprobs) else None
    return Sample(sequence.id, token_ids, chosen, "length", top)


def _best_device(gpu_required: bool) -> str:
    if torch.cuda.is_available():
        return "cuda"
    if gpu_required:
        raise SetupError("`gpus` is set, but torch sees no CUDA device")
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _context_length(config: Any, wanted: int | None) -> int:
    wanted, limits = None if wanted == -1 else wanted, scaling_limits(config)
    if positions := getattr(config.get_text_config(), "max_position_embeddings", None):
        limits.append(Limit(positions, f"the model has {positions} positions"))
    for limit in limits:
        limit.check(wanted)
    if length := wanted or min((limit.positions for limit in limits), default=None):
        return length
    raise SetupError("the model's config gives no context length; set max_model_len")
