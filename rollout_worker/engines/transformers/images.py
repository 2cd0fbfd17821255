"""Images for the transformers engine: the forward pass over a prompt that has some."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class Images:
    """Pixels only. Features are computed at each prefill, so none outlives its weights."""

    tensors: dict[str, torch.Tensor]
    end: int  # of the last image's placeholders


@contextmanager
def forward_arguments(
    model: Any, token_ids: list[int], images: Images | None
) -> Iterator[dict[str, Any]]:
    """The arguments of a forward pass over one sequence, which must run in this context."""
    ids = torch.tensor([token_ids], device=model.device)
    if images is None:
        yield {"input_ids": ids}
        return
    image_token = model.config.image_token_id
    # A sample may draw an image token, which the model then reads as text. In one pass with the
    # images, it would be taken for a placeholder. So only the embedding layer gets to see it.
    drawn = ids == image_token
    drawn[:, : images.end] = False
    ids[drawn] = int(image_token == 0)
    is_image = (ids == image_token).long()

    arguments = {"input_ids": ids, "position_ids": torch.arange(ids.shape[1]).to(ids)[None]}
    for name, tensor in images.tensors.items():
        arguments[name] = tensor.to(ids.device, model.dtype if tensor.is_floating_point() else None)
    if model.config.model_type == "gemma3":  # an image's tokens all attend to each other
        arguments["token_type_ids"] = is_image
    if hasattr(model.model, "get_rope_index"):  # M-RoPE: an image's tokens have rows and columns
        arguments["position_ids"], _ = model.model.get_rope_index(
            ids, mm_token_type_ids=is_image, image_grid_thw=arguments["image_grid_thw"]
        )

    def restore(_: Any, given: tuple[torch.Tensor]) -> torch.Tensor:
        same = given[0].shape == ids.shape
        return given[0].masked_fill(drawn, image_token) if same else given[0]

    with model.get_input_embeddings().register_forward_pre_hook(restore):
        yield arguments
