import json
import shlex
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from mircaps_assess.evaluation import ModelRun, Scoring, evaluate_captions, evaluate_detection
from mircaps_build.training import Training, train_captioner, train_detector
from mircaps_build.training.examples import BoxExamples, CaptionExample, CaptionExamples
from mircaps_cli.main import app
from mircaps_core.chosen import Filters
from mircaps_core.errors import MircapsError
from mircaps_fetch import add
from tests.builders import add_street, encoded, is_red, write
from tests.grounded_streets import hide_bottom, stored_rows

pytest.importorskip("peft")

import torch
from safetensors.torch import load_file

from mircaps_build.training.detector import _collate, _mean_ap, _mirror_half
from mircaps_build.training.vision_language import IGNORED, load_captioner
from tests.build.training.tiny_checkpoints import write_checkpoint

QUICK = {"dtype": "float32", "device": "cpu", "batch_size": 4}


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    directory = tmp_path_factory.mktemp("street")
    add_street(directory / "in", root=directory / "mircaps", count=16)
    return Filters(directory / "mircaps")


@pytest.fixture(scope="module")
def avenue(tmp_path_factory):
    """Long enough to have a validation split."""
    directory = tmp_path_factory.mktemp("avenue")
    add_street(directory / "in", root=directory / "mircaps", count=32)
    return Filters(directory / "mircaps")


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Red and blue images, captioned so: only a model that looks can tell which to say."""
    directory, files, captions = tmp_path_factory.mktemp("colours"), {}, ["file_name,caption"]
    for number in range(8):
        colour = (250 - number, 0, 0) if number % 2 else (0, 0, 250 - number)
        files[f"{number}.png"] = encoded(Image.new("RGB", (32, 32), colour), "PNG")
        captions.append(f"{number}.png,{'Red.' if number % 2 else 'Blue.'}")
    path = write(directory / "in", files | {"captions.csv": "\n".join(captions)})
    add(path, "colours", captions=path / "captions.csv", root=directory / "mircaps")
    return Filters(directory / "mircaps")


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return write_checkpoint("idefics3", tmp_path_factory.mktemp("smolvlm"))


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "blip", "blip2"])
@pytest.mark.slow
def test_each_family_learns_to_say_what_it_sees(colours, tmp_path, family):
    base = write_checkpoint(family, tmp_path / "base")
    training = Training(out=tmp_path / "out", model=base, steps=40, learning_rate=4e-3, **QUICK)

    train_captioner(training, colours, max_pixels=32 * 32)

    run, scoring = (
        ModelRun(str(tmp_path / "out"), save=tmp_path / "said.json"),
        Scoring(filters=colours, splits=("train",)),
    )
    assert evaluate_captions(run, scoring, metrics="bleu").overall.scores["BLEU-1"] == pytest.approx(1)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "out"))
    assert before.keys() == after.keys()
    kept = [name for name in before if any(part in name for part in ("vision_model", "visual", "embed"))]
    assert all(torch.equal(before[name], after[name]) for name in kept)


def test_the_loss_counts_the_caption_and_its_end_alone(smolvlm):
    learner = load_captioner(smolvlm, torch.float32, 64 * 64, train_vision=False)
    small, tiled = Image.new("RGB", (20, 20), "red"), Image.new("RGB", (64, 64), "blue")
    examples = [CaptionExample(small, "Why", "A bus."), CaptionExample(tiled, "Describe the bus.", "It says <image>.")]

    batch = learner.collate(examples)

    said = [learner.processor.tokenizer.decode(row[row != IGNORED]) for row in batch["labels"]]
    assert said == ["A bus.<|im_end|>", "It says < image>.<|im_end|>"]
    alone = learner.model(**learner.collate(examples[:1])).logits[0]
    assert torch.allclose(learner.model(**batch).logits[0, : len(alone)], alone, atol=1e-4)


def test_examples_are_the_training_splits_crops(street):
    examples = CaptionExamples(Filters(street.root, categories="car").open("region", "train"), None)

    rows = [row for row in stored_rows(street.root, "region") if (row["split"], row["category"]) == ("train", "car")]
    assert [examples[at].caption for at in range(len(examples))] == [row["captions"][0] for row in rows]
    assert is_red(examples[0].image)
    assert len(rows) < 16


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "blip", "blip2"])
def test_a_stopped_run_resumes_to_the_same_weights(street, tmp_path, family, lora_rank):
    """Without a warm-up, or the first step would change no weight."""
    base = write_checkpoint(family, tmp_path / "base")

    def run(name, **options):
        same = {"model": base, "steps": 3, "warmup": 0, "lora_rank": lora_rank, "learning_rate": 1e-3, **QUICK}
        return train_captioner(Training(out=tmp_path / name, **same | options), street, level="region")

    straight = run("straight")
    assert run("stopped", max_minutes=1e-9).steps == 1
    write(tmp_path / "stopped", {"checkpoint-2/optimizer.pt": "cut short by a kill"})
    with pytest.raises(MircapsError, match="has not finished"):
        evaluate_captions(ModelRun(str(tmp_path / "stopped")), Scoring(filters=street, splits=("train",)))
    with pytest.raises(MircapsError, match="with steps 3, not 4"):
        run("stopped", steps=4)
    resumed = run("stopped")

    one, other = (load_file(tmp_path / name / "model.safetensors") for name in ("straight", "stopped"))
    assert all(torch.equal(one[name], other[name]) for name in one)
    assert resumed.losses == straight.losses
    assert not list((tmp_path / "stopped").glob("checkpoint-*"))
    written = (tmp_path / "stopped/model.safetensors").stat().st_mtime_ns
    assert run("stopped") == resumed
    assert (tmp_path / "stopped/model.safetensors").stat().st_mtime_ns == written


def test_a_run_resumes_after_its_dataset_has_moved_but_not_on_other_captions(smolvlm, tmp_path):
    def run(root, **options):
        training = Training(out=tmp_path / "out", model=smolvlm, steps=2, **QUICK | options)
        return train_captioner(training, Filters(tmp_path / root), level="region")

    add_street(tmp_path / "in", root=tmp_path / "here", count=2)
    assert run("here", max_minutes=1e-9).steps == 1
    (tmp_path / "here").rename(tmp_path / "there")

    assert run("there").steps == 2
    regions = tmp_path / "in" / "regions.csv"
    regions.write_text(regions.read_text().replace("red", "tan"))
    add(tmp_path / "in", "street", region_captions=regions, replace=True, root=tmp_path / "there")
    with pytest.raises(MircapsError, match="on other rows"):
        run("there")


def test_a_strangers_folder_and_a_diverged_run_are_refused(street, smolvlm, tmp_path):
    with pytest.raises(MircapsError, match="neither empty nor a mircaps training run"):
        train_captioner(Training(out=smolvlm, model=smolvlm), street)
    with pytest.raises(MircapsError, match="--seed cannot be"):
        Training(out=tmp_path, seed=20270102093000)
    with pytest.raises(MircapsError, match="diverged"):
        train_captioner(Training(out=tmp_path, model=smolvlm, steps=9, learning_rate=1e30, **QUICK), street)
    assert not (tmp_path / "model.safetensors").exists()
    again = Training(out=tmp_path, model=smolvlm, steps=1, accumulate=2, gradient_checkpointing=True, **QUICK)
    assert train_captioner(again, street).losses[1] > 0


def test_boxes_stay_on_their_objects_when_images_are_mirrored(street):
    examples = BoxExamples(street.open("image", "train"), model_boxes=False)
    torch.manual_seed(0)

    def processor(images, **_):
        return {"pixel_values": torch.tensor(np.array(images)).permute(0, 3, 1, 2)}

    batch = _collate(processor, [examples[at] for at in range(8)])
    _mirror_half(None, (), batch)

    centres = set()
    for pixels, labels in zip(batch["pixel_values"], batch["labels"], strict=True):
        image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
        ((x, y, w, h),) = labels["boxes"][labels["class_labels"] == examples.classes.index("car")] * torch.tensor(
            [96, 64] * 2
        )
        assert is_red(image.crop([round(float(side)) for side in (x - w / 2, y - h / 2, x + w / 2, y + h / 2)]))
        centres.add(round(float(x)))
    assert centres == {20, 76}


@pytest.mark.parametrize(
    ("hidden", "boxes"), [(20, {"car": [20, 16, 24, 16], "person": [68, 32, 16, 24]}), (46, {"car": [20, 13, 24, 10]})]
)
def test_a_copyright_strip_is_cut_from_examples_and_their_boxes(root, tmp_path, hidden, boxes):
    add_street(tmp_path / "in", count=3)
    hide_bottom(root, hidden)

    image, classes, found = (examples := BoxExamples(Filters().open("image"), model_boxes=False))[0]

    assert image.size == (96, 64 - hidden)
    pixels = (found * (image.size * 2)).round(1).tolist()
    assert {examples.classes[at]: box for at, box in zip(classes, pixels, strict=True)} == boxes
    for config in ("image", "grounded"):
        assert CaptionExamples(Filters().open(config), None)[0].image.size == image.size
    cars = CaptionExamples(Filters(categories="car").open("region"), None)
    assert cars[0].image.size == (24, boxes["car"][3])


def test_a_copyright_strip_is_hidden_from_scored_models(root, tmp_path, monkeypatch):
    add_street(tmp_path / "in", count=3)
    hide_bottom(root, 20)
    scoring, sizes = Scoring(splits=("train", "validation", "test")), []

    class Model:
        def detect(self, image, _):
            sizes.append(image.size)
            return [("car", 1, (8, 8, 32, 24))]

        def run(self, jobs):
            for at, job in enumerate(jobs):
                sizes.append(job.load().size)
                yield at, "A street."

    monkeypatch.setattr("mircaps_build.perception.open_detector", lambda *_: Model())
    monkeypatch.setattr("mircaps_build.training.describing.open_engine", lambda *_, **__: Model())

    evaluate_captions(ModelRun(str(tmp_path)), scoring, metrics="bleu")
    assert evaluate_detection(ModelRun(str(tmp_path)), scoring).overall.scores["mAP@75"] == pytest.approx(1 / 2)
    assert sizes == [(96, 44)] * 6


@pytest.mark.parametrize("stopped_in", ["the first step", "saving the model"])
def test_a_detector_resumes_to_the_same_weights(avenue, tmp_path, monkeypatch, stopped_in):
    base = write_checkpoint("rt_detr", tmp_path / "base")

    def run(name, **options):
        training = Training(
            out=tmp_path / name, model=base, steps=3, learning_rate=1e-3, save_every=2, **QUICK | options
        )
        return train_detector(training, avenue, image_size=64)

    def interrupt(*_):
        raise KeyboardInterrupt

    straight = run("straight", batch_size=2)
    if stopped_in == "the first step":
        run("stopped", batch_size=2, max_minutes=1e-9)
        with pytest.raises(MircapsError, match="has not finished"):
            evaluate_detection(ModelRun(str(tmp_path / "stopped")), Scoring(filters=avenue, splits=("train",)))
    else:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("transformers.ImageProcessingMixin.save_pretrained", interrupt)
            run("stopped", batch_size=2)
    resumed = run("stopped", batch_size=2)

    assert (resumed.steps, resumed.losses, resumed.scores) == (straight.steps, straight.losses, straight.scores)
    assert list(straight.scores) == [3]
    one, other = (load_file(tmp_path / name / "model.safetensors") for name in ("straight", "stopped"))
    assert all(torch.equal(one[name], other[name]) for name in one)


def test_a_detector_stops_early_and_keeps_its_best_weights_across_a_kill(avenue, tmp_path, monkeypatch):
    scores, weights = iter([0.1, 0.3, KeyboardInterrupt, 0.2, 0.25]), []

    def scripted(model, *_):
        if (score := next(scores)) is KeyboardInterrupt:
            raise score
        weights.append(next(weight for weight in model.parameters() if weight.requires_grad).detach().clone())
        return score

    monkeypatch.setattr("mircaps_build.training.detector._mean_ap", scripted)
    base, out = write_checkpoint("rt_detr", tmp_path / "base"), tmp_path / "run"
    training = Training(out=out, model=base, epochs=9, learning_rate=1e-2, save_every=1, **QUICK | {"batch_size": 32})
    with pytest.raises(KeyboardInterrupt):
        train_detector(training, avenue, image_size=64, patience=2)

    trained = train_detector(training, avenue, image_size=64, patience=2)

    assert trained.scores == {1: 0.1, 2: 0.3, 3: 0.2, 4: 0.25}
    assert "Stopped early" in str(trained) and "0.300, came at step 2" in str(trained)
    saved = load_file(out / "model.safetensors").values()
    assert [any(torch.equal(each, kept) for kept in saved) for each in weights] == [False, True, False, False]
    assert not [*out.glob("best-*"), *out.glob("checkpoint-*")]
    assert train_detector(training, avenue, image_size=64, patience=2) == trained


@pytest.mark.parametrize(("scale", "expected"), [(1, 1), (0.85, 0.5), (0.5, 0)])
def test_validation_gives_cocos_map(street, scale, expected):
    from transformers import RTDetrImageProcessor

    examples = BoxExamples(street.open("image", "train"), model_boxes=False)
    waiting = iter(range(len(examples)))

    def model(pixel_values):
        _, classes, boxes = examples[next(waiting)]
        logits = 9.0 * torch.nn.functional.one_hot(torch.tensor(classes), len(examples.classes)) - 5
        return SimpleNamespace(logits=logits[None], pred_boxes=torch.tensor(boxes * [1, 1, scale, scale])[None])

    model.device = "cpu"
    processor = RTDetrImageProcessor(size={"height": 32, "width": 32})
    assert _mean_ap(model, processor, examples, 1) == pytest.approx(expected)


@pytest.mark.slow
def test_rt_detr_starts_from_the_papers_settings_and_learns_to_find_the_car(street, tmp_path):
    base = write_checkpoint("rt_detr", tmp_path / "base")

    train_detector(Training(out=tmp_path / "paper", model=base, max_minutes=1e-9), street, image_size=64)
    train_detector(
        Training(out=tmp_path / "out", model=base, steps=150, learning_rate=3e-3, **QUICK), street, image_size=64
    )

    settings = json.loads((tmp_path / "paper/mircaps-training.json").read_text())["settings"]
    assert (settings["batch_size"], settings["learning_rate"], settings["epochs"]) == (2, 1e-4, 43)
    run = ModelRun(str(tmp_path / "out"), save=tmp_path / "found.json")
    assert evaluate_detection(run, Scoring(filters=street, splits=("train",))).overall.scores["mAP@50"] > 0.25


def test_two_commands_lead_from_the_dataset_to_a_score(street, smolvlm, tmp_path):
    def run(*arguments):
        done = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    detector = ["detector", "--model", write_checkpoint("rt_detr", tmp_path / "base"), "--image-size", 64]
    captioner = ["captioner", "--model", smolvlm, "--level", "region", "--category", "car"]
    for kind, more, score in ((detector, [], "mAP@50:95"), (captioner, ["--metric", "cider"], "CIDEr-D")):
        said = run("train", *kind, "--steps", 1, "--out", tmp_path / kind[0], "--root", street.root)
        advised = shlex.split(said.partition("To score it: mircaps ")[2])
        assert score in run(*advised, *more, "--split", "train", "--save", tmp_path / f"{kind[0]}.json")
