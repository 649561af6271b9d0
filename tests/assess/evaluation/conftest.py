import json

import pytest

from tests.grounded_streets import grounded_streets
from tests.standins.bert import write_bert


@pytest.fixture(scope="package")
def streets(tmp_path_factory):
    """Shared, so no test may change it."""
    return grounded_streets(tmp_path_factory.mktemp("streets"))


@pytest.fixture
def saved(tmp_path):
    """Writes its argument as JSON, and gives the file."""

    def save(content):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(content))
        return path

    return save


@pytest.fixture(scope="package")
def tiny_bert(tmp_path_factory):
    pytest.importorskip("transformers")
    return write_bert(tmp_path_factory.mktemp("bert"))
