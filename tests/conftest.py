import pytest
from hypothesis import settings

from tests.support import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site
