import pytest

from mircaps_assess.view import view
from tests.assess.view.browser import browser, page  # noqa: F401
from tests.assess.view.folders import build_town


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    """A folder that tests only read."""
    return build_town(tmp_path_factory.mktemp("town"))


@pytest.fixture(scope="module")
def viewer(town):
    with view(town, browser=False, read_only=True) as server:
        yield server
