"""A caller's images, in whatever form, as the files that a worker will decode."""

import io
import os
import re
import threading
import time
from typing import Any

from rollout_client.core.build_request import is_chat
from rollout_spool.errors import RequestError, describe
from rollout_spool.fs.files import open_for_reading
from rollout_spool.fs.layout import Spool
from rollout_spool.prompts import images
from rollout_spool.upkeep import image_store

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_FRESH_S = 120.0  # well within the age at which a sweep may first remove an image
# Pillow reads a file at the first use of its pixels, and garbles them if two threads do.
_first_use = threading.Lock()


class Attachments:
    """The images of one request. Each is stored once, and the request names it by its hash."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._began = time.time()
        self._stored: dict[object, tuple[Any, str]] = {}

    def attach(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The same fields, with a source for each image. What is malformed is refused later."""
        prompts, rows = fields["prompts"], fields.get("images")
        if not isinstance(prompts, list | tuple):
            if rows is None:
                return fields
            prompts = prompts.tolist() if hasattr(prompts, "tolist") else [prompts]
        if rows is None:
            if not any(is_chat(prompt) and any(images.parts(prompt)) for prompt in prompts):
                return fields
            rows = [None] * len(prompts)
        if not isinstance(rows, list | tuple) or len(rows) != len(prompts):
            raise RequestError(
                f"`images` must be a list with a row for each prompt, of which there are "
                f"{len(prompts)}; give one prompt's as [[first, second]]"
            )
        names = ["the prompt"] if len(rows) == 1 else [f"prompt {i}" for i in range(len(rows))]
        done = list(map(self._prompt, names, prompts, rows))
        rows = [row for _, row in done]
        return fields | {"prompts": [p for p, _ in done], "images": rows if any(rows) else None}

    def renew_if_slow(self) -> None:
        """Call once the request is queued. Until then, only their youth has kept its images."""
        if time.time() - self._began > _FRESH_S:
            for image, source in self._stored.values():
                if not image_store.renew(self._spool, source):
                    self._store(image)

    def _prompt(self, name: str, prompt: Any, row: Any) -> tuple[Any, list[str]]:
        given = row if isinstance(row, list | tuple) else [] if row is None else [row]
        try:
            found = images.in_chat(prompt, given) if is_chat(prompt) else given
            images.check_count(len(found))
            sources = list(map(self._source, found))
        except RequestError as error:
            raise error.in_prompt(name) from None
        if not is_chat(prompt):
            return prompt, sources
        each = iter(sources)
        return images.replace_parts(prompt, lambda _: {"type": "image", "image": next(each)}), []

    def _source(self, image: Any) -> str:
        known = image if isinstance(image, str | os.PathLike) else id(image)
        if known not in self._stored:
            self._stored[known] = image, self._store(image)
        return self._stored[known][1]

    def _store(self, image: Any) -> str:
        if not images.is_stored(image):
            return image_store.store(self._spool, file_of(image), check=not _is_pil(image))
        if image_store.renew(self._spool, image):
            return str(image)
        return image_store.store(self._spool, images.read(image, self._spool.images.path))


def as_data_url(image: Any) -> str:
    """The form that needs no spool and no file, and that nobody can change."""
    if images.is_stored(image):
        raise RequestError(f"{image} is in a spool; give the image itself")
    return images.to_data_url(file_of(image))


def file_of(image: Any) -> bytes:
    """A PIL image, a path, a `data:` URL or a file's bytes, as a file's bytes."""
    if isinstance(image, str) and (image[:5].lower() == "data:" or _URL.match(image)):
        return images.from_data_url(image)  # it refuses any other URL
    if _is_pil(image):
        data = _as_png(image)
    elif isinstance(image, str | os.PathLike):
        data = _read(os.fspath(image))
    elif isinstance(image, bytes):
        data = image
    else:
        raise RequestError(
            f"a {type(image).__name__} cannot be an image; give a PIL image, a path, a data: URL "
            "or a file's bytes"
        )
    images.check_bytes(len(data))
    return data


def _is_pil(image: Any) -> bool:
    import PIL.Image

    return isinstance(image, PIL.Image.Image)


def _read(path: str) -> bytes:
    try:
        with open_for_reading(os.path.expanduser(path)) as file:
            images.check_bytes(os.fstat(file.fileno()).st_size)
            return file.read()
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        is_bad_path = isinstance(error, FileNotFoundError | IsADirectoryError | ValueError)
        code = "invalid_prompt" if is_bad_path else "image_unreadable"
        raise RequestError(f"cannot read the image {path[:200]!r}: {why}", code) from None


def _as_png(image: Any) -> bytes:
    """As a processor sees a PIL image: not turned by its EXIF, and on white where it is clear."""
    import PIL.Image

    images.check_pixels(*image.size)
    try:
        with _first_use:
            image.load()
        if "A" in image.getbands() or image.info.get("transparency") is not None:
            white = PIL.Image.new("RGBA", image.size, "white")
            image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
        flat = image.convert("RGB")
    except (OSError, ValueError, SyntaxError) as error:
        raise RequestError(f"an image is damaged or closed: {describe(error)}") from None
    flat.info = {}
    flat.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
