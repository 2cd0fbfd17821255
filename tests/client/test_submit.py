import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rollout_client import RequestError, RolloutClient, WeightsError
from rollout_client.build_request import Options
from rollout_spool.request import Request
from tests import scripted


def test_importing_the_client_pulls_in_nothing_heavy():
    code = "import sys, rollout_client; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {"torch", "numpy", "transformers", "vllm", "typer", "rich", "watchdog", "asyncio"}
    assert "rollout_client" in loaded
    assert not loaded & (heavy | {"rollout_worker"})


def test_the_keyword_options_are_the_requests_fields():
    positional = {"prompts", "weights_dir", "max_tokens", "completions", "part"}
    assert set(Options.__annotations__) == set(Request.__struct_fields__) - positional


def test_submit_writes_one_file_and_takes_arrays(site):
    request_id = site.submit(np.array([1, 2]), (3, np.int64(4)), max_tokens=np.int32(2))
    assert site.files() == [f"requests/{request_id}.json"]
    site.worker()
    assert site.collect(request_id).prompt_token_ids == [[1, 2], [3, 4]]
    assert site.files() == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"request_id": "../x"}, "cannot be a request id"),
        ({"n": 2}, "n_samples_per_prompt"),
        ({"temperature": float("nan")}, "temperature"),
        ({"prompts": "hello"}, "prompts"),
        ({"prompts": [object()]}, "it holds a object"),
        ({"prompts": ["\ud800"]}, "not valid Unicode"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(site, fields, cause):
    with pytest.raises(RequestError, match=cause):
        site.client.submit(**{"prompts": ["a"], "weights_dir": site.a, "max_tokens": 1} | fields)
    assert site.files() == []


def test_a_mistyped_path_is_refused_at_once(site):
    with pytest.raises(WeightsError, match="aa does not exist") as caught:
        site.submit(weights_dir=f"{site.a}a")
    assert caught.value.code == "weights_not_found"


def test_the_same_id_and_content_make_one_request_at_every_stage(site):
    def again():
        fields = {"weights_dir": site.a, "max_tokens": 3, "request_id": "x"}
        return RolloutClient(site.root).submit([site.gated], **fields)

    site.worker()
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: again(), range(32))) == {"x"}
    site.until_running(site.gated)
    again()
    site.gate.touch()
    site.record("x")
    again()
    site.collect("x")
    site.generate("later")
    assert [entry["prompt"] for entry in site.journal("add")] == [site.gated, "later"]
    assert site.files() == []


def test_an_id_in_use_is_refused_for_other_content_or_weights(site):
    site.submit("one", request_id="x")
    site.by_hand("y")
    for request_id in "xy":
        with pytest.raises(RequestError, match="other content") as caught:
            site.submit("two", request_id=request_id)
        assert caught.value.code == "id_conflict"
    scripted.save(site.a, 5)
    with pytest.raises(RequestError, match="other content or weights"):
        site.submit("one", request_id="x")


def test_an_id_is_free_again_once_collected(site):
    site.worker()
    for prompt in ([1], [2], [1]):
        assert site.generate(prompt, request_id="x").prompt_token_ids == [prompt]


def test_threads_share_a_client(site):
    site.worker()
    with ThreadPoolExecutor(16) as pool:
        results = pool.map(lambda token: site.generate([token]), range(200))
        assert [result.prompt_token_ids for result in results] == [[[t]] for t in range(200)]
    assert site.files() == []


def test_a_client_can_be_sent_to_another_process(site):
    site.worker()
    site.generate()
    copy = pickle.loads(pickle.dumps(site.client))
    assert copy.collect(site.submit([9])).prompt_token_ids == [[9]]
