import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.build.captioning.scripted import good
from tests.build.grounding.stand_ins import BLOCKS, SIZE, blocks_image, good_model
from tests.builders import coco_json, encoded, street, write
from tests.faults.bench import Bench
from tests.faults.processes import SMALL_DISK
from tests.standins.chat_server import ChatServer
from tests.standins.hosts import Hosts
from tests.standins.hub import Hub
from tests.standins.sources import miniature, offer_release, release_files


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    """With stand-ins for the hosts, the Hub and the models."""
    home = tmp_path_factory.mktemp("faults")
    with (
        tempfile.TemporaryDirectory(dir=SMALL_DISK or home) as directory,
        Hub(home / "hub").serving(home / "hf-home") as hub,
        Hosts() as hosts,
        ChatServer(_captioner) as captioner,
        ChatServer(good_model) as grounder,
        pytest.MonkeyPatch.context() as patch,
    ):
        directory = Path(directory).resolve()
        patch.chdir(directory)
        patch.delenv("MIRCAPS_ROOT", raising=False)
        for name, value in (hosts.env | {"HF_DATASETS_CACHE": os.fspath(directory / "cache")}).items():
            patch.setenv(name, value)
        hosts.allowance = {"zenodo.org": (10**9, 60)}
        sources = [miniature("ppe"), miniature("fgvc_aircraft")]
        for source in sources:
            source.offer(hosts)
        offer_release(hosts, *map(release_files, sources))
        fields = {"in": _inputs(home / "in"), "captioner": captioner.url, "grounder": grounder.url}
        fields |= {family: lambda family=family: _model(family, home) for family in ("idefics3", "rt_detr")}
        yield Bench(directory, tmp_path_factory.mktemp("starts"), hub, fields)


def _captioner(call):
    return good(call) if "\nAnswer" in call.prompt or "Yes or No" in call.prompt else "A street."


def _inputs(directory):
    shutil.make_archive(street(directory / "street", count=3), "gztar", directory / "street")
    street(directory / "yard", count=2, first_seed=20, prefix="y")
    edits = "street/p0,caption,A street called p0.,A lane.\nstreet/p1,region,,bird 2 2 9 9\nyard/y0,drop,,"
    write(directory, {"edits.csv": f"id,field,old,new\n{edits}"})
    street(directory / "more", count=2, first_seed=40, prefix="q")
    files = {f"p{seed}.png": encoded(blocks_image(seed), "PNG") for seed in range(2)}
    labels = coco_json({name: [BLOCKS["red"], BLOCKS["blue"]] for name in files}, SIZE)
    write(directory / "blocks", files | {"instances.json": labels})
    return directory


def _model(family, directory):
    pytest.importorskip("peft")
    from tests.build.training.tiny_checkpoints import write_checkpoint

    return write_checkpoint(family, directory / family)
