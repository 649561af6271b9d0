"""`mircaps demo`: a dataset from the bundled sample."""

from pathlib import Path

from mircaps_core.folder.store import Root
from mircaps_fetch.adding import add
from mircaps_fetch.ingest.pipeline import Summary

SAMPLE = Path(__file__).parent / "sample"


def demo(root: Root = None) -> Summary:
    """Build the dataset folder from the model-labelled sample, offline. It refuses a folder with real data."""
    captions, regions = SAMPLE / "captions.csv", SAMPLE / "regions.csv"
    return add(SAMPLE, "sample", captions=captions, region_captions=regions, replace=True, sample=True, root=root)
