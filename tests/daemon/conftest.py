import pytest
from sites import Site


@pytest.fixture
def site(tmp_path):
    """A site whose daemon is not yet started."""
    with Site(tmp_path) as made:
        yield made
