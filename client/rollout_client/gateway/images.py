"""A caller's images. Only `data:` URLs pass: the client would open a path or a stored image."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rollout_client.openai.errors import unsupported
from rollout_spool.prompts import images
from rollout_spool.prompts.chat import Message

T = TypeVar("T")

# One call at a time, since a small file can decode to a great deal of memory.
_decoding = ThreadPoolExecutor(1, "gateway-images")


def take_images(messages: list[Message]) -> tuple[list[Message], list[list[str]]]:
    """The messages with only a place for each image, and the images of each message."""
    found = [list(map(_url, images.parts([message]))) for message in messages]
    if not (count := sum(map(len, found))):
        return messages, found
    images.check_count(count)
    return images.placeholders(messages), found


def _url(part: dict[str, Any]) -> str:
    if not images.is_data_url(url := images.source_of(part)):
        raise unsupported(
            "image_url",
            "must hold the image itself, as data:image/png;base64,...: the gateway fetches no URL "
            "and opens no file",
        )
    if isinstance(given := part.get("image_url"), dict) and given.get("detail") == "low":
        raise unsupported("detail", "cannot be `low`: the model's processor sizes each image")
    return str(url)


def check_sizes(urls: list[str]) -> None:
    images.check_total(sum(images.pixels(images.from_data_url(url)) for url in urls))


async def on_image_thread(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_decoding.submit(work))
