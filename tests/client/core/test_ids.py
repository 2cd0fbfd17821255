"""An id is never stuck, and a client remembers only what is still in its spool."""

import errno
import os
import pickle

import pytest

from rollout_client import RequestError, RolloutClient, RolloutError, SetupError
from rollout_client.core import submission
from rollout_client.core.availability import Availability
from rollout_client.core.result_watcher import ResultWatcher
from rollout_spool.fs.files import Folder
from rollout_spool.queue import claims
from tests.support.harness import plant_worker


def test_discard_on_a_client_of_another_spool_finds_nothing(site):
    request_id = site.submit()
    assert not RolloutClient(site.folder / "other").discard(request_id)
    assert site.client.discard(request_id)
    assert not site.client.discard(request_id)


def test_requests_that_another_process_collects_are_forgotten(site, monkeypatch):
    monkeypatch.setattr(submission, "_SUMMARIES_BEFORE_A_SWEEP", 8)
    waiting = site.submit()
    for _ in range(50):
        claims.cancel(site.spool, gone := site.submit())
        claims.remove_result(site.spool, gone)
    known = submission.summaries[site.spool.real_root].by_id
    assert waiting in known and len(known) <= 8
    assert not site.client.discard(gone)


def test_a_search_between_two_uses_of_an_id_does_not_end_the_second(site, monkeypatch):
    watcher = ResultWatcher(site.spool, Availability(lambda _: None, float("inf")))
    errors, find = [], claims.find

    def notify(_request_id, error):
        errors.append(error.code)

    def overtaken(spool, request_id):
        """The first wait ends before the search looks, and the second begins before it returns."""
        monkeypatch.setattr(claims, "find", find)
        watcher.withdraw("x", notify)
        site.client.discard("x")
        place = find(spool, request_id)
        watcher.expect(site.submit(request_id="x"), notify)
        return place

    site.submit(request_id="x")
    monkeypatch.setattr(claims, "find", overtaken)
    monkeypatch.setattr(watcher, "_start", lambda: None)  # so that this thread makes the search
    watcher.expect("x", notify)
    watcher._look_for("x")
    assert (claims.find, errors) == (find, [])
    site.client.discard("x")
    watcher._look_for("x")
    assert errors == ["unknown_request"]


@pytest.mark.parametrize("harm", ["result deleted", "ticket damaged", "ticket emptied"])
def test_discard_frees_an_id_whose_files_were_harmed(site, harm):
    site.worker()
    site.generate(request_id="x", keep=True)
    if harm == "result deleted":
        os.remove(site.root / "results/x.json")
    else:
        (site.root / "tickets/x.json").write_text("{" if "damaged" in harm else "")
    with pytest.raises(RolloutError, match="`discard` frees its id"):
        site.generate(request_id="x")
    assert site.client.discard("x")
    assert site.generate("another", request_id="x").completions
    assert site.files() == []


@pytest.mark.parametrize("again", ["submit", "generate"])
@pytest.mark.parametrize("answered", [False, True])
def test_an_unnamed_large_request_can_be_sent_again_by_the_id_that_it_got(site, again, answered):
    prompts, fields = [list(range(3000))] * 4, {"max_tokens": 2048}
    request_id = site.submit(*prompts, **fields)
    site.worker(wait=False)
    if answered:
        site.record(request_id)
    with pytest.raises(RequestError, match="other content"):
        site.submit(*prompts[1:], request_id=request_id, **fields)
    if again == "submit":
        assert site.submit(*prompts, request_id=request_id, **fields) == request_id
        site.collect(request_id)
    else:
        site.generate(*prompts, request_id=request_id, **fields)
    assert len(site.journal("add")) == len(prompts)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EACCES])
@pytest.mark.parametrize("call", ["submit", "publish", "cancel", "discard", "sleep"])
def test_a_disk_that_refuses_a_write_raises_an_error_of_both_kinds(site, monkeypatch, call, number):
    request_id = site.submit()
    plant_worker(site.spool, "far", state="idle")
    calls = {
        "submit": site.submit,
        "publish": lambda: site.client.publish(site.a),
        "cancel": lambda: site.client.cancel(request_id),
        "discard": lambda: site.client.discard(request_id),
        "sleep": site.client.sleep,
    }

    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch, pytest.raises(SetupError) as caught:
        patch.setattr(Folder, "writer", refuse)
        calls[call]()
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, type(OSError(number, ""))) and error.errno == number
    assert os.strerror(number) in str(error) and str(site.root) in str(error)
    assert site.files() == [f"requests/{request_id}.json"]


@pytest.mark.parametrize("route", ["client", "by hand"])
def test_a_schema_that_refers_to_another_file_is_refused(site, route):
    schema = {"items": [{"$ref": "other.json"}]}
    site.worker()
    with pytest.raises(RequestError, match=r"only to its own parts, not 'other\.json'"):
        if route == "client":
            site.submit(json_schema=schema)
        site.collect(site.by_hand("x", json_schema=schema))
