import os

import pytest
from hypothesis import settings

from tests.support import Site

# Trainer and engine share the cores, and threads that spin while they wait starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site
