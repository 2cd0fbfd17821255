"""Chat with images to tokens, by a model's processor, alike in a worker and on the trainer's side.

An image here is a PIL image, or a `data:` URL, which is decoded only while it is needed.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from rollout_spool.errors import RequestError, describe
from rollout_spool.prompts import chat, images, tokenizing

# A processor holds the tensors of all its images at once: for SmolVLM 53 MB each, however small.
AT_ONCE = 4


def load(auto_processor: Any, source: str, **options: Any) -> Any:
    """`auto_processor` is transformers' class, which this package does not import."""
    processor = auto_processor.from_pretrained(source, **options)
    tokenizer_of(processor).encode("a")  # as in `tokenizing.load`
    return processor


def is_processor(given: Any) -> bool:
    return hasattr(given, "image_processor") and hasattr(given, "tokenizer")


def tokenizer_of(given: Any) -> Any:
    """A tokenizer as it is, or a processor's tokenizer with the processor's chat template."""
    if not is_processor(given):
        return given
    if given.chat_template in (None, given.tokenizer.chat_template):
        return given.tokenizer
    tokenizer = _twin(given.tokenizer, str(given.chat_template))
    vars(tokenizer).update(vars(given.tokenizer), chat_template=given.chat_template)
    return tokenizer


@functools.lru_cache(maxsize=8)
def _twin(tokenizer: Any, template: str) -> Any:
    """Always the same object, since what is learned about a template is cached by tokenizer."""
    return copy.copy(tokenizer)


def encode_chat(
    processor: Any,
    messages: Sequence[chat.Message],
    chat_images: Sequence[Any],
    template: Mapping[str, Any],
    check: Callable[[str], None] = lambda text: None,
) -> list[int]:
    """The ids of `apply_chat_template`, a processor's or, without images, a tokenizer's.

    `check` sees the text before it is tokenized.
    """
    tokenizer, sees = tokenizer_of(processor), is_processor(processor)
    check(text := chat.render(tokenizer, messages, template, with_images=sees))
    # A processor adds special tokens unless the template has written the first of them.
    special = sees and not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    return encode(processor, text, chat_images, add_special_tokens=special)


def encode(
    processor: Any, text: str, chat_images: Sequence[Any], *, add_special_tokens: bool = False
) -> list[int]:
    """The ids of a text in which a chat template has marked each image's place."""
    tokenizer = tokenizer_of(processor)
    if not chat_images:
        return tokenizing.token_ids(tokenizer, text, add_special_tokens)
    between = _between_images(processor, text, len(chat_images))
    if len(chat_images) <= AT_ONCE:
        output = process(processor, text, chat_images, add_special_tokens=add_special_tokens)
        return list(map(int, output["input_ids"][0]))
    # No group is of one image, which some processors expand otherwise than one among several.
    groups = -(-len(chat_images) // AT_ONCE)
    bounds = (len(chat_images) * index // groups for index in range(groups + 1))
    expanded = [e for a, b in pairwise(bounds) for e in _expansions(processor, chat_images[a:b])]
    text = "".join(a + b for a, b in zip(between, [*expanded, ""], strict=True))
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens))


def require_processor(given: Any) -> None:
    if not (is_processor(given) and getattr(given, "image_token", None)):
        raise RequestError(
            f"messages with images need a processor that has an `image_token`, and this is a "
            f"{type(given).__name__}",
            "unsupported",
        )


def _between_images(processor: Any, text: str, count: int) -> list[str]:
    require_processor(processor)
    between = text.split(token := str(processor.image_token))
    if len(between) <= count:
        raise RequestError(
            f"the chat template would leave out an image: it places {len(between) - 1} of {count}. "
            "Many show images only in a user's message"
        )
    if len(between) > count + 1:
        raise RequestError(f"the text of a message holds {token}, which stands for an image")
    return between


def _expansions(processor: Any, chat_images: Sequence[Any]) -> list[str]:
    text = " ".join([str(processor.image_token)] * len(chat_images))
    output = process(processor, text, chat_images, return_text_replacement_offsets=True)
    if len(found := output.get("text_replacement_offsets", [[]])[0]) != len(chat_images):
        raise RequestError(
            f"this processor does not say how it expands an image, so it takes at most {AT_ONCE} "
            "at once; a later transformers may",
            "unsupported",
        )
    return [each["replacement"] for each in found]


def process(processor: Any, text: str, chat_images: Sequence[Any], **options: Any) -> Any:
    pixels = [
        images.decode(images.from_data_url(p)) if isinstance(p, str) else p for p in chat_images
    ]
    try:
        return processor(text=[text], images=[pixels], **options)
    except ValueError as error:  # for example, an image that is too narrow
        raise RequestError(f"the processor refuses an image: {describe(error)}") from error
