"""The manifest of a published checkpoint: checkpoints/<run>/<version>/rollout-manifest.json."""

import errno
import hashlib
import os
import re
from typing import Annotated, Literal

import msgspec

from rollout_spool.checkpoints.history import History
from rollout_spool.errors import WeightsError
from rollout_spool.fs.files import (
    ignoring_gone,
    is_gone,
    list_names,
    open_for_reading,
    refresh_path,
)

MANIFEST_FILE = "rollout-manifest.json"
DELTA_FILE = "delta.bin"
SHORTCUT_FILE = "shortcut.bin"
FORMAT_VERSION = 1

_VERSION_NAME = re.compile(r"[0-9]{8,18}")

# At most one folder deep, which is where a tokenizer keeps its named chat templates.
FILE_NAME = r"^(\w+/)?[^/.\x00][^/\x00]*$"
FileName = Annotated[str, msgspec.Meta(pattern=FILE_NAME)]


class FileEntry(msgspec.Struct, frozen=True):
    size: int
    xxh3_128: str


class Base(msgspec.Struct, frozen=True):
    """The weights that an adapter was trained on."""

    weights_dir: str
    weights_id: str


class Delta(msgspec.Struct, frozen=True):
    """The change from an earlier version of the same run."""

    base_version: int
    base_id: str
    file: FileEntry
    # `hashing.of_blocks` for each file of this version. The first release wrote none.
    blocks: dict[str, str] = {}


class ImageProbe(msgspec.Struct, frozen=True):
    """A second probe, whose text follows an image."""

    image: str  # a data: URL
    token_ids: list[int]
    logprobs: list[float]  # of the last token_ids


class FarProbe(msgspec.Struct, frozen=True):
    """A long probe, which ends past the model's attention window."""

    token_ids: list[int]
    logprobs: list[float]  # of the last token_ids


class Witness(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the trainer's own forward pass gave for a probe."""

    token_ids: list[int]
    logprobs: list[float]  # of token_ids[1:]
    dtypes: list[str]  # all that the weights were computed in or cast to
    with_image: ImageProbe | None = None
    # The settings in which the model under an adapter differed from its base; see configs.py.
    config: dict[str, str] = {}
    far: FarProbe | None = None  # only in the first version that a process publishes to a run


class Manifest(msgspec.Struct, kw_only=True, frozen=True):
    format_version: int = FORMAT_VERSION
    version: int
    weights_id: str
    files: dict[FileName, FileEntry]  # of the whole checkpoint, even if only a delta is stored
    delta: Delta | None = None
    # A delta that a full version has beside its files, for workers that hold the one before.
    shortcut: Delta | None = None
    deltas_follow: bool = False  # a worker should keep a copy that it can patch
    base: Base | None = None
    witness: Witness | None = None
    history: History | None = None  # if it was published with a step
    publisher: str | None = None  # tells one trainer's process from another

    @property
    def step(self) -> int | None:
        return self.history.step if self.history else None

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files.values())

    @property
    def change(self) -> Delta | None:
        return self.delta or self.shortcut

    @property
    def change_file(self) -> str:
        return DELTA_FILE if self.delta else SHORTCUT_FILE

    @property
    def witness_id(self) -> str | None:
        if self.witness is None:
            return None
        near = msgspec.structs.replace(self.witness, far=None)  # which later versions lack
        return hashlib.sha256(msgspec.json.encode(near)).hexdigest()[:32]

    @property
    def kind(self) -> Literal["full", "delta", "adapter"]:
        return "adapter" if self.base else "delta" if self.delta else "full"


class _ManifestFormat(msgspec.Struct):
    format_version: int


def content_id(files: dict[str, FileEntry], base: Base | None) -> str:
    content = msgspec.json.encode([files, base and base.weights_id], order="sorted")
    return f"content:{hashlib.sha256(content).hexdigest()[:32]}"


def read_manifest(folder: str) -> Manifest | None:
    path = os.path.join(folder, MANIFEST_FILE)
    try:
        refresh_path(path)
        with open_for_reading(path) as file:
            data = file.read()
        if (
            found := msgspec.json.decode(data, type=_ManifestFormat).format_version
        ) != FORMAT_VERSION:
            raise WeightsError(f"{path} is in format {found}; upgrade rollout-spool to read it")
        manifest = msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise WeightsError(f"{path} is damaged: {error}") from None
    except OSError as error:
        if is_gone(error) or error.errno in (errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
            return None
        raise
    if manifest.weights_id != content_id(manifest.files, manifest.base):
        raise WeightsError(f"{path} is damaged: its weights_id does not match its hashes")
    # A copy under another name is a plain folder, which its owner may well overwrite.
    in_place = os.path.basename(os.path.realpath(folder)) == version_name(manifest.version)
    return manifest if in_place else None


def stamp(folder: str) -> object:
    """Changes when another version takes the place of this one. Far cheaper than reading it."""
    try:
        with open_for_reading(os.path.join(folder, MANIFEST_FILE)) as file:
            info = os.fstat(file.fileno())
    except OSError:
        return object()  # equal to no other, so whoever asks will read it and learn why
    return info.st_ino, info.st_ctime_ns


def run_of(folder: str) -> str:
    """The folder that holds a version and its siblings, even if `folder` is a link to it."""
    return os.path.dirname(os.path.realpath(folder))


def version_name(version: int) -> str:
    return f"{version:08d}"


def versions_in(names: list[str]) -> list[int]:
    return sorted(int(name) for name in names if _VERSION_NAME.fullmatch(name))


def sibling(folder: str, version: int) -> str:
    """The folder of another version of the same run."""
    return os.path.join(run_of(folder), version_name(version))


def newest(folder: str) -> str:
    """The folder of the newest version of the same run."""
    try:
        versions = versions_in(list_names(run_of(folder)))
    except OSError as error:
        raise WeightsError(f"cannot list the run of {folder}: {error}") from error
    return sibling(folder, versions[-1]) if versions else folder


def is_pruned(folder: str) -> bool:
    """Whether this names a version that is gone, in a run that has a later one."""
    with ignoring_gone():
        present = versions_in(list_names(run_of(folder)))
        for number in versions_in([os.path.basename(folder)]):
            return number not in present and number < max(present, default=0)
    return False


def head_of(run: str) -> Manifest | None:
    """The manifest of a run's newest version. A user's own folder in the run has none."""
    tried: list[int] = []
    with ignoring_gone():
        # All that were listed may have been pruned since, behind a newer one.
        while (versions := versions_in(list_names(run))) != tried:
            for number in reversed(tried := versions):
                if found := read_manifest(os.path.join(run, version_name(number))):
                    return found
    return None
