"""One suite for every engine, run through a real worker against real checkpoints."""

import shutil

import pytest

from rollout_client import RolloutClient
from rollout_spool.heartbeat import read_status
from rollout_spool.layout import Spool
from tests import models


@pytest.fixture(
    scope="package",
    params=[
        pytest.param("transformers", marks=pytest.mark.model),
        pytest.param("vllm", marks=[pytest.mark.model, pytest.mark.vllm]),
    ],
)
def engine(request):
    return request.param


@pytest.fixture(scope="package")
def spool(engine, tmp_path_factory):
    return tmp_path_factory.mktemp(engine)


@pytest.fixture(scope="package")
def worker(engine, spool):
    with models.real_worker(spool, engine) as worker:
        yield worker


@pytest.fixture(scope="package")
def client(spool, worker):
    return RolloutClient(spool)


@pytest.fixture(scope="package")
def a(tmp_path_factory):
    return models.save(models.tiny(1), tmp_path_factory.mktemp("a"))


@pytest.fixture(scope="package")
def b(tmp_path_factory):
    return models.save(models.tiny(2), tmp_path_factory.mktemp("b"))


@pytest.fixture
def copy(b, tmp_path):
    """A copy of `b` to spoil."""
    return shutil.copytree(b, tmp_path / "copy")


@pytest.fixture
def generate(client, a):
    def generate(*prompts, **fields):
        fields = {"weights_dir": a, "max_tokens": 8, "timeout": 400} | fields
        return client.generate(list(prompts or ["Once upon a time"]), **fields)

    return generate


@pytest.fixture
def status(spool, worker):
    return lambda: read_status(Spool(spool), worker.worker_id)
