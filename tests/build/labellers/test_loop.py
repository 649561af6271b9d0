"""Ground with a stand-in server, train tiny real architectures on its output, and ground again with those."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import mircaps
from mircaps_build import ground
from mircaps_build.labellers import train_drc, train_scm
from mircaps_build.labellers.examples import GroundedImages, RegionExamples, SceneExamples
from mircaps_build.training import Training
from mircaps_cli.main import app
from mircaps_core.chosen import Filters
from mircaps_core.errors import MircapsError
from mircaps_core.folder.store import read_folder
from tests.build.grounding.stand_ins import add_blocks, good_model, kind_of, links, packed
from tests.grounded_streets import hide_bottom, stored_rows
from tests.standins.chat_server import ChatServer

pytest.importorskip("peft")

from safetensors.torch import load_file

from mircaps_build.training.drc import RegionCaptioner
from tests.build.training.tiny_checkpoints import write_checkpoint

pytestmark = pytest.mark.slow

BOXES = {"boxes_only": True, "yes": True}
SAID = "A red car with sharp corners. The car has a notch. Its surface is smooth."


def teacher(call):
    return "The car has a notch. Its surface is smooth." if kind_of(call) == "detail" else good_model(call)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A folder whose images each have a red and a blue car."""
    directory = tmp_path_factory.mktemp("taught")
    add_blocks(directory / "in", directory / "mircaps", labelled=("red", "blue"), seeds=range(3))
    with ChatServer(teacher) as server:
        ground(endpoint=server.url, root=directory / "mircaps", **BOXES)
    return directory / "mircaps"


@pytest.fixture(scope="module")
def trained(taught):
    base, outs = write_checkpoint("idefics3", taught.parent / "base"), {}
    for kind, train in (("drc", train_drc), ("scm", train_scm)):
        settings = {"steps": 70, "batch_size": 2, "learning_rate": 6e-3, "lora_rank": 0, "dtype": "float32"}
        outs[kind] = train(
            Training(out=taught.parent / kind, model=base, workers=0, **settings), Filters(taught)
        ).directory
    return outs


@pytest.fixture
def fresh(tmp_path, root):
    add_blocks(tmp_path / "in", root, labelled=("red", "blue"))
    return root


def stored(root, kind):
    folder = read_folder(root)
    return [row for part in folder.manifest.grounding.parts[kind] for row in folder.read(part).to_pylist()]


def test_the_trained_models_replace_both_stages_and_that_is_recorded(trained, taught, fresh):
    with ChatServer(good_model) as server:
        ground(endpoint=server.url, **trained, **BOXES)
        assert ground(endpoint=server.url, **trained, **BOXES).images == 0

    row, expected = packed(fresh)[0], packed(taught)[0]
    assert {kind_of(call) for call in server.calls} == {"check"}
    assert (row["method"], links(row)) == ("scm", links(expected))
    assert row["objects"]["description"] == expected["objects"]["description"] == [SAID, SAID.replace("red", "blue")]
    (run,) = read_folder(fresh).manifest.grounding.runs
    for kind, model in (("descriptions", "drc"), ("scenes", "scm")):
        assert run[kind][model].startswith(f"{model}/{model}@")
        assert {each["origin"] for each in stored(fresh, kind)} == {f"model:{run[kind][model]}"}
    with pytest.raises(MircapsError, match="an SCM wrote them"):
        train_scm(Training(out=fresh.parent / "again"), Filters(fresh))


def test_a_drc_does_not_learn_what_a_drc_wrote(trained, taught, tmp_path):
    root = shutil.copytree(taught, tmp_path / "mircaps")
    redo = {"stages": "objects", "redo": True, "root": root, **BOXES}
    training = Training(out=tmp_path / "out", model=taught.parent / "base", steps=1, workers=0, dtype="float32")

    ground(drc=trained["drc"], verify=False, **redo)
    with pytest.raises(MircapsError, match=r"no description to learn from.*a DRC described them"):
        train_drc(training, Filters(root))

    row = next(row for row in stored_rows(root) if row["split"] == "train")
    with ChatServer(teacher) as server:
        ground(endpoint=server.url, ids=row["objects"]["region_id"][0], **redo)
    assert "1 of the objects left out: a DRC described them" in str(train_drc(training, Filters(root)))


def test_eval_shows_a_drc_what_training_did_and_reads_a_references_file(trained, taught, root, monkeypatch):
    row, passes, describe = packed(shutil.copytree(taught, root))[0], [], RegionCaptioner.describe
    monkeypatch.setattr(
        RegionCaptioner, "describe", lambda own, given, most: passes.extend(given) or describe(own, given, most)
    )
    ids, image = row["objects"]["region_id"], Path(row["image"]["path"])
    mircaps.edit([{"id": name, "field": "caption", "new": SAID} for name in ids])
    annotation = {"image_id": 1, "caption": SAID, "bbox": row["objects"]["bbox"][1]}
    Path("refs.json").write_text(
        json.dumps({"images": [{"id": 1, "file_name": image.name}], "annotations": [annotation]})
    )
    options = {"level": "region", "model": str(trained["drc"]), "metrics": "bleu", "max_new_tokens": 4}

    mircaps.evaluate("captions", split=["train", "validation", "test"], keep_leaks=True, save="own.json", **options)
    mircaps.evaluate("captions", references="refs.json", images=image.parent, **options)

    example = RegionExamples(GroundedImages(Filters(root, ids=row["image_id"]).open("grounded", keep_leaks=True)))[0]
    own, other = passes
    assert own[:4] == example[:4]
    assert (other.names, other.masks) == (["object"], example.masks[1:])
    assert [each["region_id"] for each in json.loads(Path("own.json").read_text())] == ids
    with pytest.raises(MircapsError, match="is a DRC"):
        mircaps.evaluate("captions", references="refs.json", images=image.parent, prompt="Say.", **options)


def test_what_the_verifier_doubts_is_dropped_from_both(trained, fresh):
    def doubter(call):
        is_sentence = "this caption" in call.prompt
        return "No" if is_sentence and not any(end in call.prompt for end in ("corners.", "smooth.")) else "Yes"

    with ChatServer(doubter) as server:
        summary = ground(endpoint=server.url, **trained, **BOXES)

    row = packed(fresh)[0]
    assert row["objects"]["description"][0].startswith("A red car") and "notch" not in str(row)
    assert any(reason.startswith("detail") for reason in summary.rejected)
    assert "daylight" not in row["caption"] and row["method"] == "composed"


def test_unverified_they_need_no_other_model_and_a_lost_image_fails_alone(trained, fresh):
    next(fresh.rglob("p1.png")).unlink()

    summary = ground(model="no-such-model", verify=False, **trained, **BOXES)

    assert packed(fresh)[0]["objects"]["description"][0] == SAID
    assert summary.failed == 3 and "could not be read" in summary.last_error


def test_a_wrong_folder_or_stage_is_refused(trained, fresh):
    with pytest.raises(MircapsError, match="holds no DRC"):
        ground(drc=trained["scm"])
    with pytest.raises(MircapsError, match="holds no SCM"):
        ground(scm="nowhere")
    with pytest.raises(MircapsError, match="Add --stage scene"):
        ground(scm=trained["scm"], stages="objects")


def test_scenes_made_by_rules_are_not_learnt_unasked(taught, tmp_path):
    root = shutil.copytree(taught, tmp_path / "mircaps")
    ground(root=root, model="SmolVLM-256M", stages="scene", redo=True, yes=True)
    with pytest.raises(MircapsError, match="--composed takes those too"):
        train_scm(Training(out=tmp_path / "out"), Filters(root))


@pytest.mark.parametrize(("kind", "family"), [("drc", "qwen2_5_vl"), ("drc", "idefics3"), ("scm", "internvl")])
def test_the_command_trains_adapters_and_saves_a_plain_checkpoint(taught, tmp_path, kind, family):
    base, out = write_checkpoint(family, tmp_path / "base"), tmp_path / "out"
    options = f"--steps 3 --batch-size 2 --max-pixels 1024 --workers 0 --gradient-checkpointing --root {taught}"

    result = CliRunner().invoke(app, f"train {kind} --model {base} --out {out} {options}", catch_exceptions=False)

    assert "3 of 3 steps" in result.output
    assert "auto_map" not in json.loads((out / "config.json").read_text()) and not list(out.glob("*.py"))
    weights, before = load_file(out / "model.safetensors"), load_file(f"{base}/model.safetensors")
    assert set(weights) - set(before) == ({"id_patches.narrow", "id_patches.kernel"} if kind == "drc" else set())
    assert kind == "scm" or weights["id_patches.kernel"].abs().max() > 0


@pytest.mark.parametrize(("family", "lora_rank"), [("idefics3", 0), ("qwen2_5_vl", 4)])
def test_a_stopped_drc_resumes_to_the_same_weights(taught, tmp_path, family, lora_rank):
    base = write_checkpoint(family, tmp_path / "base")
    same = {"model": base, "steps": 3, "batch_size": 1, "warmup": 0, "lora_rank": lora_rank, "device": "cpu"}

    def run(name, **options):
        training = Training(out=tmp_path / name, dtype="float32", **same, **options)
        return train_drc(training, Filters(taught), max_pixels=1024)

    run("straight")
    assert run("stopped", max_minutes=1e-9).steps == 1
    run("stopped")

    one, other = (load_file(tmp_path / name / "model.safetensors") for name in ("straight", "stopped"))
    assert one["id_patches.kernel"].any()
    assert [name for name in one if not one[name].equal(other[name])] == []


def test_neither_model_is_shown_the_hidden_strip(taught, tmp_path):
    root = shutil.copytree(taught, tmp_path / "mircaps")
    hide_bottom(root, 60, "blocks")
    images = GroundedImages(Filters(root).open("grounded", "train"))

    regions, scene = RegionExamples(images)[0], SceneExamples(images, composed=False)[0]

    assert {each.size for each in (regions.image, *regions.masks)} == {(320, 140)}
    assert regions.masks[0].getbbox() == (20, 100, 100, 140)
    assert scene.image.width / scene.image.height == pytest.approx(320 / 140, 0.01)
