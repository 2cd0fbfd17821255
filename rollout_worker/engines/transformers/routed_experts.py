"""Records the experts that a transformers model sends tokens to, in the passes where a row asks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from rollout_spool.errors import RequestError
from rollout_worker.engines import routing
from rollout_worker.engines.base import Sample, Sequence
from rollout_worker.engines.transformers.sampler import SampleRow


def require_experts(model: Any) -> None:
    if not (blocks := _blocks(model)):
        raise RequestError(routing.DENSE, "unsupported")
    if not all(hasattr(block.experts, "num_experts") for block in blocks):
        raise RequestError(
            f"`return_routed_experts` cannot read the routing of {type(blocks[0]).__name__}, "
            "which does not hold its experts as transformers' own models do",
            "unsupported",
        )


@contextmanager
def recording(model: Any, groups: list[list[SampleRow]]) -> Iterator[None]:
    """Around one forward pass, whose line `i` is the context of every row in `groups[i]`."""
    asking = [
        (line, row)
        for line, group in enumerate(groups)
        for row in group
        if row.sequence.sampling.return_routed_experts
    ]
    if not asking:
        yield
        return
    with _listening(model) as layers:
        yield
    experts = _stacked(layers, len(groups))
    for line, row in asking:  # lines are padded on the left
        count = 1 if row.sample.token_ids else len(row.sequence.prompt)
        row.experts.append(experts[line, -count:].copy())


def finished(row: SampleRow) -> Sample:
    """The sample of a row that has ended, with its experts if it asked."""
    if row.experts:
        tokens = len(row.sequence.prompt) + len(row.sample.token_ids)
        row.sample.routed_experts = routing.checked(np.concatenate(row.experts), tokens)
    return row.sample


def scored(score: Callable[[Any, Sequence], Sample], model: Any, sequence: Sequence) -> Sample:
    """`score(model, sequence)`, which is one forward pass, with its experts if they are wanted."""
    if not sequence.sampling.return_routed_experts:
        return score(model, sequence)
    with _listening(model) as layers:
        sample = score(model, sequence)
    sample.routed_experts = routing.checked(_stacked(layers, 1)[0], len(sequence.prompt))
    return sample


def _blocks(model: Any) -> list[Any]:
    return [module for module in model.modules() if "experts" in dict(module.named_children())]


@contextmanager
def _listening(model: Any) -> Iterator[list[torch.Tensor]]:
    """Gives a tensor of (tokens, k) for each layer that has experts."""
    layers: list[torch.Tensor] = []

    def keep(chosen: torch.Tensor, experts: int) -> None:
        layers.append(chosen.to(getattr(torch, routing.dtype_name(experts))))

    def before_experts(experts: Any, arguments: tuple[Any, ...]) -> None:
        _, chosen, _ = arguments
        keep(chosen, experts.num_experts)

    def after_llama4_router(router: Any, _: Any, output: tuple[Any, ...]) -> None:
        _, logits = output  # it runs every expert, and weights all but these with zero
        keep(logits.topk(router.top_k).indices, router.num_experts)

    with ExitStack() as hooks:
        for block in _blocks(model):
            hooks.enter_context(
                block.router.register_forward_hook(after_llama4_router)
                if type(block).__name__ == "Llama4TextMoe"
                else block.experts.register_forward_pre_hook(before_experts)
            )
        yield layers


def _stacked(layers: list[torch.Tensor], lines: int) -> Any:
    """An array of (lines, positions, layers, k)."""
    return torch.stack(layers, 1).unflatten(0, (lines, -1)).cpu().numpy()
