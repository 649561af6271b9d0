import gc
import os
import tempfile
from pathlib import Path

import pytest

# Set before `datasets` is imported: tests use neither the user's Arrow cache nor a download counter.
_cache = tempfile.TemporaryDirectory(prefix="mircaps-tests-")
os.environ["HF_DATASETS_CACHE"] = _cache.name
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
# Small tensors and tables gain little from a second thread, and lose much when every core runs tests.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# As the command line does.
gc.set_threshold(50_000)
# Waiting for the disk matters only in a power cut. Commands in a process of their own still wait.
os.fsync = lambda _descriptor: None


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """A collection would go through all of torch's and transformers' objects, for half a second each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Where the dataset goes by default: `./mircaps` in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MIRCAPS_ROOT", raising=False)
    return tmp_path / "mircaps"


@pytest.fixture(scope="session")
def shared_data():
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("the real photos and labels in ../shared/data are absent")
    return path
