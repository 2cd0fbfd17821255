"""The spool's images/: each file once, kept while it is needed, with no lock.

Whoever is about to name an image in a request first stamps its file, or writes it. A sweep spares
what is young or named. It renames the rest aside, and puts back any that was stamped meanwhile.
So either the sweep sees the stamp, or the other side sees that the file is gone, and writes it.
"""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from rollout_spool.errors import SetupError
from rollout_spool.fs.files import Folder, ignoring_gone, is_gone, nonce
from rollout_spool.fs.layout import Spool
from rollout_spool.prompts import images
from rollout_spool.queue import claims
from rollout_spool.upkeep import authorship

_NAMED = re.compile(rb"sha256(?::|\\u003[aA])([0-9a-f]{64})")
_PIECE_BYTES = 2**20
_OVERLAP_BYTES = 80


def store(spool: Spool, data: bytes, *, check: bool = True) -> str:
    """Returns the source that names this file. With `check`, a new one must decode."""
    source = images.STORED + images.key_of(data)
    if not renew(spool, source, data):
        if check:
            images.decode(data)
        try:
            (folder := spool.images).make()
            spool.put(folder, images.file_name(source), data)
        except NotADirectoryError:
            message = f"{folder.path} is a link or a file; move it, so that images can be kept"
            raise SetupError(message, "bad_spool") from None
    return source


def renew(spool: Spool, source: str, content: bytes | None = None) -> bool:
    """Have sweeps spare a stored image for now. False means that it must be written again."""
    name = images.file_name(source)
    with suppress(OSError), spool.images.reader(name) as file:
        os.utime(file.fileno())
        if content is None or file.read() == content:
            return bool(spool.images.has(name))  # else it was renamed before the stamp arrived
    return False


def listing(spool: Spool) -> dict[str, os.stat_result]:
    """Our files, with any that a sweep has set aside."""
    try:
        names = filter(authorship.is_image, spool.images.names())
    except NotADirectoryError:  # a user's own link or file
        return {}
    found = {name: spool.images.stat(name) for name in names}
    return {name: info for name, info in found.items() if info and stat.S_ISREG(info.st_mode)}


def remove(spool: Spool, name: str, seen: os.stat_result) -> bool:
    """Remove a file that `needed` did not name, unless it has been stamped since it was seen."""
    folder, proper = spool.images, name.partition(".")[0] + images.SUFFIX
    if not folder.move(name, folder, aside := f"{proper}.{nonce()}"):
        return False
    with ignoring_gone():  # another sweep has taken it over
        with folder.reader(aside) as file:  # on NFS, `stat` would not show a new stamp
            unused = os.fstat(file.fileno()).st_mtime_ns == seen.st_mtime_ns
        if not unused:
            folder.link(aside, folder, proper)
        folder.remove(aside)
        return unused
    return False


def needed(spool: Spool) -> set[str]:
    """The keys of the images that a request names, or a result that has not been collected."""
    keys, read = set[str](), set[tuple[Folder, str]]()
    for _ in range(2):  # a file that slips away from one look is caught by the next
        for folder, name in _holders(spool):
            if (folder, name) in read:
                continue
            try:
                keys.update(_named_in(folder, name))
                read.add((folder, name))
            except OSError as error:
                if not (is_gone(error) or error.errno in (errno.ELOOP, errno.EINVAL)):
                    raise
    return keys


def _holders(spool: Spool) -> Iterator[tuple[Folder, str]]:
    """In the order in which files move."""
    yield from ((spool.tmp, name) for name in spool.tmp.names() if authorship.is_temp_file(name))
    yield from ((spool.requests, name) for name in spool.requests.names())
    for worker_id in claims.holders(spool):
        yield from ((place.folder, place.name) for place in claims.held_by(spool, worker_id))
    yield from ((spool.settling, name) for name in spool.settling.names())
    for request_id in spool.ids(spool.results.names()):
        if authorship.is_result(spool, request_id):
            yield spool.results, spool.file_name(request_id)


def _named_in(folder: Folder, name: str) -> Iterator[str]:
    """By its bytes, so that it may be any size or format, or a later release's."""
    text = b""
    with folder.reader(name) as file:
        while piece := file.read(_PIECE_BYTES):
            text = text[-_OVERLAP_BYTES:] + piece.replace(b"\0", b"")  # UTF-16 too
            yield from map(bytes.decode, _NAMED.findall(text))
