import shutil

import pytest

from tests.assess.view.browser import browser, page  # noqa: F401
from tests.builders import add_street


@pytest.fixture(scope="session")
def two_streets(tmp_path_factory):
    directory = tmp_path_factory.mktemp("streets")
    add_street(directory / "high", "high", directory / "mircaps", count=12, license="CC-BY-4.0")
    add_street(directory / "low", "low", directory / "mircaps", count=5, first_seed=50, prefix="q")
    return directory / "mircaps"


@pytest.fixture
def streets(two_streets, root):
    """The default folder: `high` has 12 images under CC BY, `low` 5 with no licence, each with two crops."""
    return shutil.copytree(two_streets, root)
