import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mircaps_assess import assess
from mircaps_assess.clip import PictureFile, find_model, open_scorer
from mircaps_assess.clip.scorer import Framing
from mircaps_assess.clip.stored import stored_scores
from mircaps_core.errors import MircapsError
from mircaps_core.folder.store import read_folder
from mircaps_fetch import add
from tests.builders import add_street, jpeg, make_image, rows, write
from tests.standins.clip import write_clip
from tests.standins.hosts import refuse_other_machines

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

CAPTIONS = ["A street called home.", "The red car of the person stands by the café.", "Dog", "A red car.", ""]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_clip(tmp_path_factory.mktemp("clip"), CAPTIONS))


@pytest.fixture
def encoded_images(monkeypatch):
    from mircaps_assess.clip.towers import ImageTower

    counts, encode = [], ImageTower.__call__
    monkeypatch.setattr(ImageTower, "__call__", lambda own, pixels: counts.append(len(pixels)) or encode(own, pixels))
    return counts


def stock(model):
    images, tokenizer = transformers.CLIPImageProcessorPil, transformers.CLIPTokenizer
    processor = transformers.CLIPProcessor(images.from_pretrained(model), tokenizer.from_pretrained(model))
    return transformers.CLIPModel.from_pretrained(model), processor


def stock_scores(model, images, captions):
    network, processor = stock(model)
    with torch.no_grad():
        out = network(**processor(text=captions, images=images, padding=True, truncation=True, return_tensors="pt"))
    return (100 * out.image_embeds * out.text_embeds).sum(1).numpy()


@pytest.mark.parametrize("activation", ["quick_gelu", "gelu"])
def test_scores_equal_those_of_transformers_for_every_shape_and_length(tmp_path, activation):
    model = str(write_clip(tmp_path, CAPTIONS, activation=activation))
    images = [make_image(at, size) for at, size in enumerate([(640, 427), (97, 333), (224, 224), (5, 4)])]
    captions = [*CAPTIONS, "The red car stands. " * 40]

    ours = list(open_scorer(find_model(model), "cpu").scores((image, captions) for image in images))

    expected = stock_scores(model, [image for image in images for _ in captions], captions * len(images))
    np.testing.assert_allclose(np.concatenate(ours), expected, atol=1e-3)


def test_a_long_caption_is_scored_by_its_first_75_tokens_and_a_spelled_end_token_ends_nothing(model):
    start = "red car " * 37
    captions = [start + "dog " + "street " * 50, start + "dog", start + "home", "A car <|endoftext|> dog", "A car"]
    ((long, cut, other, spelled, short),) = open_scorer(find_model(model)).scores([(make_image(0), captions)])
    assert long == pytest.approx(cut, abs=1e-4)
    assert min(abs(long - other), abs(spelled - short)) > 0.01


def test_hidden_rows_are_not_seen_and_an_unreadable_image_gives_nan(model, tmp_path):
    make_image(0).save(path := str(tmp_path / "a.png"))
    subjects = [PictureFile(path, 20), PictureFile(path + "x"), make_image(0).crop((0, 0, 96, 44))]
    hidden, missing, cut = open_scorer(find_model(model)).scores((each, ["A red car."]) for each in subjects)
    assert hidden == pytest.approx(cut, abs=1e-4)
    assert np.isnan(missing).all()


@pytest.mark.parametrize("size", [(2500, 1900), (1700, 2600), (2, 400), (400, 3)])
def test_large_and_thin_images_are_framed_as_the_processor_frames_them(size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    expected = transformers.CLIPImageProcessorPil(do_rescale=False, do_normalize=False)(image)["pixel_values"][0]
    square = Framing(224, 224, Image.Resampling.BICUBIC)(np.asarray(image))
    assert abs(square.transpose(2, 0, 1) - np.asarray(expected, float)).max() <= (0 if min(size) > 3 else 2)


def test_a_folder_is_scored_as_its_rows_would_be_with_each_image_encoded_once(root, tmp_path, model, encoded_images):
    add_street(tmp_path / "street", count=25)
    lines = ["file_name,caption", *(f"a.jpg,{caption}" for caption in CAPTIONS[:4])]
    path = write(tmp_path / "one", {"a.jpg": jpeg(70), "captions.csv": "\n".join(lines)})
    add(path, "one", captions=path / "captions.csv")

    result = assess(clip_model=model, quality=False).assessment
    assert result.clip_model == Path(model).name

    assert sum(encoded_images) == 26 + 50
    stored = pq.read_table(root / "assessment" / "clip_scores.parquet").to_pylist()
    stored = {(row["region_id"] or row["image_id"], row["caption"]): row["score"] for row in stored}
    for level in ("image", "region"):
        pairs = [(row, caption) for row in rows(root, level) for caption in row["captions"]]
        expected = stock_scores(model, [row["image"] for row, _ in pairs], [caption for _, caption in pairs])
        ours = [stored[row[f"{level}_id"], caption] for row, caption in pairs]
        np.testing.assert_allclose(ours, expected, atol=1e-3)
        assert result.overall.clip_score[level].mean == pytest.approx(max(expected.mean(), 0), abs=1e-3)
        worst = result.worst_pairs[level]
        assert [pair.score for pair in worst] == pytest.approx(sorted(expected)[:20], abs=1e-3)
        assert (worst[0].caption, worst[0].bbox) == (
            pairs[expected.argmin()][1],
            pairs[expected.argmin()][0].get("bbox"),
        )
    assert [own.clip_score["overall"].count for own in result.sources.values()] == [4, 75]
    assert "Worst region captions" in (root / "assessment" / "report.html").read_text()

    assert assess(clip_model=model, quality=False).assessment == result
    assert assess(clip_model=model, quality=False, sample=9).assessment.overall.clip_score["region"].interval
    assert sum(encoded_images) == 76


def test_a_score_belongs_to_its_pixels_and_caption_whatever_else_changes(root, tmp_path, model):
    add_street(tmp_path / "street", count=2)
    worst = assess(clip_model=model, quality=False).assessment.worst_pairs
    add_street(tmp_path / "more", "more", count=3, first_seed=20)
    assess(clip=False, quality=False)

    folder, image, region = read_folder(root), worst["image"][0], worst["region"][0]
    hashes = dict(zip(*folder.table("street", "images", ["image_id", "sha256"]).to_pydict().values(), strict=True))
    crop = next(row["image"].filename for row in rows(root, "region") if row["region_id"] == region.region_id)
    subjects = pa.array([hashes[image.image_id], crop, crop])
    scores = stored_scores(folder).of(subjects, pa.array([image.caption, region.caption, "Edited since."]))

    np.testing.assert_equal(scores, np.float32([image.score, region.score, np.nan]))


def test_captions_past_clips_limit_are_counted_also_from_the_cache(root, tmp_path, model):
    lines = ["file_name,caption", "a.jpg," + "red car " * 36, "a.jpg," + "red car " * 38]
    path = write(tmp_path / "one", {"a.jpg": jpeg(70), "captions.csv": "\n".join(lines)})
    add(path, "one", captions=path / "captions.csv")
    for _ in range(2):
        assert assess(clip_model=model, quality=False).assessment.clip_cut_captions == {"image": 1, "region": 0}


def test_scores_equal_torchmetrics(model, monkeypatch):
    refuse_other_machines(monkeypatch)
    from torchmetrics.multimodal import CLIPScore

    network, processor = stock(model)
    # torchmetrics expects these to return tensors, as they did before transformers 5.
    for name in ("get_image_features", "get_text_features"):
        setattr(network, name, lambda *inputs, features=getattr(network, name): features(*inputs).pooler_output)  # noqa: B008
    images, captions = [np.array(make_image(seed, (300, 200))) for seed in range(4)], CAPTIONS[:4]
    metric = CLIPScore(lambda: (network, processor))
    metric.update([torch.from_numpy(image).permute(2, 0, 1) for image in images], captions)

    ours = open_scorer(find_model(model)).scores(zip(images, ([caption] for caption in captions), strict=True))

    assert np.concatenate(list(ours)).sum() == pytest.approx(metric.score.item(), abs=1e-3)


def test_new_weights_in_the_same_folder_are_not_answered_from_the_cache(root, tmp_path):
    add_street(tmp_path / "street", count=2)
    first, second = (
        assess(clip_model=str(write_clip(tmp_path / "clip", CAPTIONS, seed=seed))).assessment for seed in (1, 2)
    )
    assert first.worst_pairs != second.worst_pairs


def test_captions_of_a_lost_crop_are_counted_as_left_out(root, tmp_path, model):
    add_street(tmp_path / "street", count=3)
    next((root / "crops").rglob("*.jpg")).unlink()
    result = assess(clip_model=model).assessment
    assert result.overall.clip_score["region"].count == 5
    assert "verify --repair" in result.left_out["clip_pairs"]


@pytest.mark.parametrize("lost", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_named_model_that_is_not_whole_is_an_error(root, tmp_path, model, lost):
    add_street(tmp_path / "street", count=2)
    (shutil.copytree(model, tmp_path / "clip") / lost).unlink()
    with pytest.raises(MircapsError, match="Give "):
        assess(clip_model="clip")
