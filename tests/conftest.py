import os

import pytest
from hypothesis import settings

from tests.support import Site

# Trainer and engine share the cores, and threads that spin while they wait starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Container images set this, and each of the many engines would then compile vLLM's source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run, tests that share a worker or a rig go to one process, in order."""
    for item in items:
        shared = item.callspec.params["engine"] if "contract" in item.path.parts else item.path.stem
        item.add_marker(pytest.mark.xdist_group(shared))
