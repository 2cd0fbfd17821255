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


def pytest_configure(config):
    config.addinivalue_line("markers", "hub: downloads from the Hugging Face Hub")
    config.addinivalue_line("markers", "v2: a contract test that also runs on vLLM's V2 runner")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def engine(item):
        return item.callspec.params["engine"] if "contract" in item.path.parts else None

    unmarked = [i for i in items if engine(i) == "vllm-v2" and not i.get_closest_marker("v2")]
    config.hook.pytest_deselected(items=unmarked)
    items[:] = [item for item in items if item not in unmarked]
    # In a parallel run, tests that share a worker or a rig go to one process, in order.
    for item in items:
        item.add_marker(pytest.mark.xdist_group(engine(item) or item.path.stem))
