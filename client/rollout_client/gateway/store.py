"""What a gateway with a name keeps in the spool, so that it can go on after it was killed."""

import errno
import fcntl
import logging
import threading
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from rollout_client.agents.episode import Turn
from rollout_client.gateway.answer import Answer
from rollout_client.gateway.history import Node, Prompt
from rollout_spool.errors import SetupError
from rollout_spool.fs import leases
from rollout_spool.fs.files import nonce
from rollout_spool.fs.layout import Spool, spool_errors
from rollout_spool.prompts.chat import Message
from rollout_spool.queue import gateways
from rollout_spool.records.request import check_id

_log = logging.getLogger(__name__)


class NameInUseError(SetupError):
    """Another live gateway has this name."""


class SavedWeights(msgspec.Struct, frozen=True):
    weights_dir: str
    weights_id: str | None  # if they are published
    follow: bool = False


class GatewayState(msgspec.Struct, frozen=True):
    gateway_id: str
    started_with: str | None = None  # the setting `weights_dir`
    port: int = 0
    key_digests: list[str] = []  # of the trainer's keys that it has made
    weights: SavedWeights | None = None  # once it has moved
    adapters: dict[str, SavedWeights] = {}
    found: list[str] = []  # those of the adapters that no trainer loaded, oldest first


@dataclass(frozen=True)
class SavedCall:
    call: str
    nodes: list[Node]
    answer: Answer
    request_ids: list[str]


class _PromptRecord(msgspec.Struct, omit_defaults=True):
    parent: str | None
    added: bytes
    messages: list[Message]
    template: dict[str, Any]
    text: str | None
    images: list[str]


class _NodeRecord(msgspec.Struct, omit_defaults=True):
    id: str
    prompt: int
    sampled: bytes
    logprobs: bytes
    turn: Turn
    message: Message | None
    text: str | None
    run: str | None
    experts: tuple[str, list[int], bytes] | None  # dtype, shape and content


class _CallRecord(msgspec.Struct):
    call: str
    request_ids: list[str]
    media_type: str
    answer: list[bytes]
    prompts: list[_PromptRecord]
    nodes: list[_NodeRecord]


class GatewayStore(ExitStack):
    """Without a name it keeps nothing. Safe to share between threads."""

    def __init__(self, spool: Spool, name: str | None, fresh: bool) -> None:
        super().__init__()
        self.spool, self.durable = spool, name is not None
        self.state = GatewayState(nonce()[:8])
        self._changing = threading.Lock()
        if name is None:
            return
        self._folder = spool.gateways / check_id(name)
        with spool_errors(spool), ExitStack() as stack:
            spool.gateways.make()
            stack.enter_context(leases.renewing(self._folder))
            self._folder.touch()
            self._lock(stack.enter_context(self._folder.writer(gateways.LOCK_FILE, append=True)))
            for file in filter(gateways.is_own_file, self._folder.names() if fresh else []):
                if file != gateways.LOCK_FILE:
                    self._folder.remove(file)
            if (data := self._folder.read(gateways.STATE_FILE)) is not None:
                try:
                    self.state = msgspec.json.decode(data, type=GatewayState)
                except msgspec.DecodeError as error:
                    raise self.unusable(f"is damaged: {error}") from None
            self.push(stack.pop_all())

    def _lock(self, file: Any) -> None:
        """The kernel drops this lock with the process, and no forked child inherits it."""
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                message = f"a live gateway uses {self._folder.path}; give this one another `name`"
                raise NameInUseError(message) from None
            _log.warning("cannot check that no other gateway has this name: %s", error)

    def unusable(self, why: str) -> SetupError:
        return SetupError(f"the gateway kept in {self._folder.path} {why}; `fresh` starts anew")

    def change(self, **changes: Any) -> None:
        with self._changing, spool_errors(self.spool):
            state = msgspec.structs.replace(self.state, **changes)
            if self.durable:
                self.spool.put(self._folder, gateways.STATE_FILE, msgspec.json.encode(state))
            self.state = state

    def add_session(self, session_id: str, key_digest: str) -> None:
        if self.durable:
            with spool_errors(self.spool):
                self._folder.write(f"{session_id}.session", key_digest.encode(), sync=False)

    def remove_session(self, session_id: str) -> None:
        if self.durable:
            with spool_errors(self.spool):
                self._folder.remove(f"{session_id}.session")

    def add_call(self, session_id: str, saved: SavedCall) -> None:
        """The newline comes first, so that a write that is cut short spoils no later one."""
        line = msgspec.json.encode(_record(saved))
        name = f"{session_id}.session"
        with spool_errors(self.spool), self._folder.writer(name, append=True) as file:
            file.writelines((b"\n", line))

    def sessions(self) -> Iterator[tuple[str, str, Iterator[SavedCall]]]:
        """Each one's id, the digest of its key, and its calls."""
        names = self._folder.names() if self.durable else []
        for match in filter(None, map(gateways.SESSION_FILE.fullmatch, names)):
            with spool_errors(self.spool), self._folder.reader(match[0]) as file:
                if key_digest := file.readline().strip().decode(errors="replace"):
                    yield match[1], key_digest, _calls(file)
                else:  # a call ended just after its session was closed
                    self._folder.remove(match[0])


def _record(saved: SavedCall) -> _CallRecord:
    places = {prompt: i for i, prompt in enumerate(dict.fromkeys(n.prompt for n in saved.nodes))}
    prompts = [
        _PromptRecord(
            p.parent.id if p.parent else None,
            p.added.tobytes(),
            p.messages,
            p.template,
            p.text,
            p.images,
        )
        for p in places
    ]
    nodes = [
        _NodeRecord(
            *(n.id, places[n.prompt], n.sampled.tobytes(), n.logprobs.tobytes(), n.turn),
            *(n.message, n.text, n.run),
            None if n.experts is None else (n.experts.dtype.str, n.experts.shape, n.experts.data),
        )
        for n in saved.nodes
    ]
    answer = saved.answer
    return _CallRecord(
        saved.call, saved.request_ids, answer.media_type, answer.pieces, prompts, nodes
    )


def _calls(lines: Iterator[bytes]) -> Iterator[SavedCall]:
    """A line that was cut short is of a call that got no answer, so nothing builds on it."""
    known: dict[str | None, Node | None] = {None: None}
    for line in lines:
        with suppress(msgspec.DecodeError, UnicodeError, KeyError):
            record = msgspec.json.decode(line, type=_CallRecord)
            prompts = [
                Prompt(
                    known[p.parent], array("i", p.added), p.messages, p.template, p.text, p.images
                )
                for p in record.prompts
            ]
            nodes = [_node(each, prompts[each.prompt]) for each in record.nodes]
            known |= {node.id: node for node in nodes}
            answer = Answer(record.answer, record.media_type)
            yield SavedCall(record.call, nodes, answer, record.request_ids)


def _node(record: _NodeRecord, prompt: Prompt) -> Node:
    sampled, logprobs = array("i", record.sampled), array("d", record.logprobs)
    node = Node(prompt, sampled, logprobs, record.turn, record.message, record.text, record.run)
    node.id = record.id
    if record.experts:
        import numpy as np

        dtype, shape, content = record.experts
        node.experts = np.frombuffer(content, dtype).reshape(shape)
    return node
