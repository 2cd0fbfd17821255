"""The base model and its named adapters, each published to a run that its calls follow.

So a call in flight goes on with the weights that replace its own, as it would on vLLM.

An update is all or nothing. It takes effect when the new base is published, and from then on no
call is let onto an adapter until that has been published again over the new base.
"""

import logging
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from rollout_client.agents.tokenizer import stored_whole
from rollout_client.client import RolloutClient
from rollout_client.gateway.policy import Policy, location_of
from rollout_client.gateway.service import Service
from rollout_client.gateway.vllm_admin.inbox import delivery
from rollout_client.openai.errors import HttpError
from rollout_spool.checkpoints import hub, manifest, weights
from rollout_spool.errors import RolloutError, WeightsError, describe
from rollout_spool.fs.files import Folder, nonce
from rollout_spool.queue import gateways
from rollout_spool.upkeep import retention

_log = logging.getLogger(__name__)

MAX_ADAPTERS = 256  # that trainers have loaded
MAX_FOUND = 32  # that were found by name; the oldest is dropped, and found again if it is wanted


class ServedModels:
    """One thread at a time may change them. Any may read `adapters`, which is replaced whole."""

    def __init__(self, service: Service, folder: str, started_with: str) -> None:
        self.names = list(dict.fromkeys([started_with, service.model]))  # of the base
        self._names_of_the_base = [*self.names, *_base_under(started_with, service.client.spool)]
        self.adapters: dict[str, Policy] = {}
        self._service, self._folder = service, os.path.realpath(os.path.expanduser(folder))
        self._spool, state = service.store.spool, service.store.state
        self._run = gateways.run_name(state.gateway_id)
        self._client = RolloutClient(self._spool.root)  # it holds the base of the next delta
        self._found = list(state.found)
        # On NFS 4, deleting a file blocks for 100 s once a host that read it has crashed.
        self._deleting = ThreadPoolExecutor(1, "gateway-prune")
        for name, saved in state.adapters.items():
            try:
                location = location_of(saved, self._spool.root)
                self.adapters[name] = service.policy.successor(location, follow=True)
            except WeightsError as error:
                why = f"cannot go on with its adapter {name!r}: {error.message}"
                raise service.store.unusable(why) from None
        if state.weights is None:
            self._copy_first_weights()

    def _copy_first_weights(self) -> None:
        """The copy is not saved, so a restart before any update needs no `resume`.

        A delta or an adapter cannot be copied alone, so its calls end on it.
        """
        first = self._service.policy.weights
        if not first.base and stored_whole(first) == first.location:
            copy = self._client.publish(_fetched(first.location), run=self._run)
            self._service.policy = self._service.policy.successor(copy, follow=True)

    @property
    def _base(self) -> weights.Weights:
        served = self._service.policy.weights
        return served.base or served

    def named(self, name: str | None) -> Policy | None:
        if name is None or name in self.names:
            return self._service.policy
        return self.adapters.get(name)

    def update(self, path: str) -> None:
        """New weights for the base. The adapters move onto them."""
        with delivery(self._folder, path) as new:
            new.add_checkpoint(like=_fetched(stored_whole(self._base)))
            published = self._client.publish(new.folder, run=self._run, delta=True, keep=2)
        self._service.move_to(published, follow=True)
        moved = dict(self.adapters)
        try:
            for name in filter(self.is_on_an_old_base, self.adapters):
                moved[name] = self._publish(moved[name].weights.location, moved[name])
        except (OSError, RolloutError) as error:
            _log.warning("some adapters will move to the new base at their next call: %s", error)
        self.adapters = moved  # their runs are the same, so the saved state still leads to them
        self._tidy(moved)

    def is_on_an_old_base(self, name: str | None) -> bool:
        adapter = self.adapters.get(name or "")
        base = adapter.weights.base if adapter else None
        return base is not None and base.weights_id != self._base.weights_id

    def rebase(self, name: str) -> None:
        """For an adapter that was left behind by a kill, a failure or a move by another route."""
        if self.is_on_an_old_base(name):
            old = self.adapters[name]
            self._keep(self.adapters | {name: self._publish(old.weights.location, old)}, name)

    def load(self, name: str, path: str, *, in_place: bool) -> None:
        """If the name is taken, its calls in flight move to the new adapter only `in_place`."""
        if name in self.names:
            raise HttpError(400, "invalid_request", f"{name!r} is a name of the base model")
        if name not in self.adapters and len(self.adapters) - len(self._found) >= MAX_ADAPTERS:
            message = f"{MAX_ADAPTERS} adapters are loaded; unload those that are no longer used"
            raise HttpError(400, "too_many_adapters", message)
        with delivery(self._folder, path) as new:
            if trained_on := new.add_adapter(self._base.location):
                self._require_our_base(trained_on)
            policy = self._publish(new.folder, self.adapters.get(name) if in_place else None)
        self._found = [other for other in self._found if other != name]
        self._keep(self.adapters | {name: policy}, name)

    def find(self, name: str) -> Policy:
        """An adapter in the subfolder of that name, as vLLM's filesystem resolver finds one."""
        if known := self.named(name):  # another call has just found it
            return known
        try:
            with delivery(self._folder, os.path.join(self._folder, name)) as new:
                self._require_our_base(new.add_adapter(self._base.location) or "")
                policy = self._publish(new.folder, None)
        except HttpError as error:
            if error.status not in (403, 404):
                raise
            message = (
                f"{name[:300]!r} is not the model {self.names[0]!r}, nor a loaded adapter, nor one "
                f"in {self._folder}"
            )
            raise HttpError(404, "model_not_found", message, "model") from None
        self._found.append(name)
        dropped, self._found = self._found[:-MAX_FOUND], self._found[-MAX_FOUND:]
        self._keep({n: p for n, p in self.adapters.items() if n not in dropped} | {name: policy})
        return policy

    def unload(self, name: str) -> None:
        """Its calls in flight still end."""
        if name not in self.adapters:
            raise HttpError(404, "model_not_found", f"no adapter {name[:300]!r} is loaded")
        self._found = [other for other in self._found if other != name]
        self._keep({other: policy for other, policy in self.adapters.items() if other != name})

    def close(self) -> None:
        """Call when no call is in flight, and the base has been released."""
        for policy in self.adapters.values():
            policy.release()
        self._deleting.shutdown()
        if not self._service.store.durable:
            self._remove_runs(but=set())

    def _publish(self, folder: str, replacing: Policy | None) -> Policy:
        """A client remembers each run that it has published to, so this takes a new one."""
        run = _run_of(replacing) if replacing else f"{self._run}.{nonce()}"
        client = RolloutClient(self._spool.root)
        published = client.publish(folder, run=run, base=self._base.location, keep=None)
        return self._service.policy.successor(published, follow=True)

    def _require_our_base(self, trained_on: str) -> None:
        names = *self._names_of_the_base, self._base.location
        if not (trained_on and any(_same_model(trained_on, ours) for ours in names)):
            raise WeightsError(
                f"its base is {trained_on[:300]!r}, and ours is {self.names[0]!r}. If those are "
                "one model, give the gateway the first name as `--model`"
            )

    def _keep(self, adapters: dict[str, Policy], *republished: str) -> None:
        self._service.save_adapters(adapters, self._found)
        self.adapters = adapters
        self._tidy(republished)

    def _tidy(self, republished: Iterable[str]) -> None:
        """A prune reads every manifest in the spool, so one does for all of these adapters."""
        runs = [_run_of(self.adapters[name]) for name in republished]

        def delete(folders: list[Folder]) -> None:
            self._deleting.submit(retention.delete, folders)

        try:
            retention.prune(self._spool, 2, run=runs, delete=delete)
        except (OSError, RolloutError) as error:
            _log.warning("old versions of adapters stay until gc: %s", error)
        self._remove_runs(but={self._run, *map(_run_of, self.adapters.values())})

    def _remove_runs(self, but: set[str]) -> None:
        """One that a call still uses stays until the next time. An adapter goes before its base."""
        try:
            for run in sorted(set(self._spool.checkpoints.subfolders()) - but, reverse=True):
                if run.startswith(self._run):
                    retention.remove_run(self._spool, run)
        except (OSError, RolloutError) as error:
            _log.warning("weights that are no longer served stay until gc: %s", error)


def _base_under(weights_dir: str, root: str) -> list[str]:
    """Where the whole model is, which for an adapter is its base."""
    location = weights.locate(os.path.expanduser(weights_dir), os.getcwd())
    if not os.path.isabs(location):
        return []
    return [weights.base_of(location, manifest.read_manifest(location), root) or location]


def _same_model(named: str, ours: str) -> bool:
    """Two paths to one folder, or one Hub id. Revisions count only where both have one."""
    if os.path.isabs(named) or os.path.isabs(ours):
        return os.path.realpath(named) == os.path.realpath(ours)
    (name, revision), (our_name, our_revision) = hub.split(named), hub.split(ours)
    return name == our_name and (revision == our_revision or not (revision and our_revision))


def _run_of(policy: Policy) -> str:
    return os.path.basename(manifest.run_of(policy.weights.location))


def _fetched(location: str) -> str:
    """A folder on this host with these weights."""
    if os.path.isabs(location):
        return location
    from huggingface_hub import snapshot_download

    name, revision = hub.split(location)
    try:
        return snapshot_download(name, revision=revision, allow_patterns=[*hub.MODEL_FILES, "*.py"])
    except (OSError, ValueError) as error:
        message = f"cannot fetch {location} from the Hub: {describe(error)}"
        raise WeightsError(message, "weights_not_found") from error
