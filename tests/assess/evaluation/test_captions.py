import json
import shutil
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mircaps_assess.evaluation import ModelRun, Scoring, evaluate_captions
from mircaps_assess.evaluation.meteor import meteor, meteor_scores
from mircaps_assess.evaluation.ngrams import ngram_scores, tokenize
from mircaps_core.chosen import Filters, coco_id
from mircaps_core.errors import MircapsError
from tests.builders import mircaps
from tests.grounded_streets import hide_bottom, stored_rows
from tests.standins.chat_server import ChatServer

HELD_OUT = ("validation", "test")


@pytest.fixture(scope="module")
def coco(shared_data):
    return {path.stem: json.loads(path.read_text()) for path in (shared_data / "metrics/captions").glob("*.json")}


def references(by_id):
    return {"annotations": [{"image_id": key, "caption": text} for key, texts in by_id.items() for text in texts]}


def predictions(by_id):
    return [{"image_id": key, "caption": text} for key, text in by_id.items()]


def test_the_command_gives_pycocoevalcaps_scores(coco, saved):
    files = saved(coco["captions_val2014_fakecap_results"]), saved(references(coco["references_tokenized"]))

    done = mircaps("eval", "captions", files[0], "--references", files[1], "--json")

    result, expected = json.loads(done.stdout)["overall"], coco["expected"]["recomputed"]
    for ours, theirs in {**{f"BLEU-{n}": f"Bleu_{n}" for n in range(1, 5)}, "CIDEr-D": "CIDEr"}.items():
        assert result["scores"][ours] == pytest.approx(expected[theirs], abs=1e-9)
    assert result["scores"]["METEOR"] == pytest.approx(expected["METEOR"] - 0.0098, abs=5e-4)
    each = np.array([scores["CIDEr"] for scores in coco["expected_per_image"].values()])
    low, high = result["intervals"]["CIDEr-D"]
    assert high - low == pytest.approx(2 * 1.96 * each.std() / len(each) ** 0.5, rel=0.1)


def test_each_images_scores_follow_cocos(coco):
    expected = coco["expected_per_image"]
    candidates = [coco["candidates_tokenized"][key][0].split() for key in expected]
    truth = [[text.split() for text in coco["references_tokenized"][key]] for key in expected]

    assert ngram_scores(candidates, truth).cider == pytest.approx([each["CIDEr"] for each in expected.values()])
    ours = meteor(*meteor_scores(candidates, truth).counts.T)["METEOR"]
    assert np.corrcoef(ours, [each["METEOR"] for each in expected.values()])[0, 1] > 0.96


def test_raw_captions_are_tokenised_as_by_stanfords_tokenizer(coco):
    for each in coco["references_raw_partial"]["annotations"]:
        assert " ".join(tokenize(each["caption"])) in coco["references_tokenized"][str(each["image_id"])]


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        ("A man's dog can't swim, and/or won't.", "a man 's dog ca n't swim and/or wo n't"),
        (
            "The U.S. F-16 (grey) at 1,000.5 ft. near St. Louis.",
            "the u.s. f-16 -lrb- grey -rrb- at 1,000.5 ft. near st. louis",
        ),
        ("He said \u201chello\u201d \u2014 it\u2019s 10:30 a.m. now... ok?", "he said hello it 's 10:30 a.m. now ok"),
        ("No. 5 bus, AT&T, b&w, -5 degrees", "no. 5 bus at&t b & w -5 degrees"),
        ("A cafe\u0301", "a caf\xe9"),
        ("I cannot go etc.", "i can not go etc."),
    ],
)
def test_awkward_captions_too(caption, words):
    assert tokenize(caption) == words.split()


SENTENCES = st.lists(st.sampled_from(["a", "b", "c"]), max_size=7)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(SENTENCES, st.lists(SENTENCES, min_size=1, max_size=3)), min_size=1, max_size=4))
def test_bleu_counts_are_clipped_matches_even_of_empty_captions(items):
    counts = ngram_scores(*zip(*items, strict=True)).bleu_counts

    for (candidate, truth), row in zip(items, counts, strict=True):
        assert row[0] == min((abs(len(each) - len(candidate)), len(each)) for each in truth)[1]
        for n in range(1, 5):
            own, *others = ([tuple(s[at : at + n]) for at in range(len(s) - n + 1)] for s in (candidate, *truth))
            assert row[4 + n] == sum(min(own.count(g), max(other.count(g) for other in others)) for g in set(own))


def test_dataset_rows_are_scored_without_leaks_and_against_a_baseline(streets, saved):
    rows = [row for row in stored_rows(streets) if row["split"] in HELD_OUT and row["captions"]]
    right = saved(predictions({coco_id(row["image_id"]): row["captions"][0] for row in rows}))
    wrong = saved(predictions({row["image_id"]: "A car, a person and a zebra." for row in rows}))

    result = evaluate_captions(right, Scoring(filters=Filters(streets), splits=HELD_OUT, baseline=wrong))

    leaking = sum(row["leaks"] for row in rows)
    assert leaking
    assert result.by_source["street"].pictures == len(rows) - leaking
    assert result.left_out["predictions left out: about no scored row"] == leaking
    assert result.overall.scores["BLEU-4"] == pytest.approx(1)
    assert result.overall.gain_intervals["CIDEr-D"][0] > 5


def test_chair_counts_only_what_the_source_would_have_labelled(root, tmp_path, saved):
    from mircaps_fetch import add
    from tests.builders import street, write

    path = write(street(tmp_path / "in", 2), {"classes.txt": "car\nperson\nboat\n"})
    add(path, "street", captions=path / "captions.csv")
    said = saved(predictions({"p0": "A man, a taxi and a ship.", "p1": "A zebra by a car."}))

    scores = evaluate_captions(said, Scoring(splits=("train", *HELD_OUT))).overall.scores

    assert (scores["CHAIRi"], scores["CHAIRs"]) == (1 / 4, 1 / 2)


def test_regions_of_one_image_are_resampled_together(streets, saved):
    rows = [row for row in stored_rows(streets, "region") if row["split"] == "train"]
    said = [{"region_id": r["region_id"], "caption": r["captions"][0] if r["category"] == "car" else ""} for r in rows]

    result = evaluate_captions(saved(said), Scoring(filters=Filters(streets), splits=("train",)), level="region")

    assert result.overall.pictures == len(rows) / 2
    assert result.overall.intervals["METEOR-2005"] == pytest.approx([0.498] * 2)


def test_bertscore_is_the_greedy_match_with_the_best_reference(tiny_bert, saved):
    import torch
    import transformers

    files = saved(predictions({1: "a red car", 2: ""})), saved(references({1: ["blue sky .", "a car"], 2: ["a car"]}))
    result = evaluate_captions(files[0], Scoring(references=files[1]), metrics="bertscore", text_model=tiny_bert)

    embed = transformers.pipeline("feature-extraction", tiny_bert, device="cpu")
    one, other = (embed(text, return_tensors=True)[0] for text in ("a red car", "a car"))
    cosines = torch.cosine_similarity(one[:, None], other[None], dim=2)
    precision, recall = cosines.amax(1)[1:-1].mean(), cosines.amax(0)[1:-1].mean()
    assert result.overall.scores == {"BERTScore": pytest.approx(float(precision * recall / (precision + recall)), 1e-5)}


def test_a_text_model_that_lacks_weights_gives_no_score(tiny_bert, saved, tmp_path):
    config = shutil.copytree(tiny_bert, tmp_path / "bert") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    said, scoring = saved(predictions({1: "a car"})), Scoring(references=saved(references({1: ["a red car"]})))

    with pytest.raises(MircapsError, match=r"lacks weights such as encoder\.layer\.2"):
        evaluate_captions(said, scoring, metrics="bertscore", text_model=str(config.parent))


def test_clipscore_is_the_mean_cosine(streets, saved, tmp_path):
    pytest.importorskip("transformers")
    from mircaps_assess.clip import PictureFile, find_model, open_scorer
    from tests.standins.clip import write_clip

    rows = [row for row in stored_rows(streets) if row["split"] == "train" and row["captions"]][:3]
    said, clip = {row["image_id"]: row["captions"][0] for row in rows}, str(write_clip(tmp_path / "clip", ["a street"]))
    scoring = Scoring(filters=Filters(streets), splits=("train",))

    result = evaluate_captions(saved(predictions(said)), scoring, metrics="clipscore", clip_model=clip)

    each = open_scorer(find_model(clip)).scores((PictureFile(row["image"]["path"]), row["captions"]) for row in rows)
    assert result.overall.scores["CLIPScore"] == pytest.approx(np.mean(list(each)) / 100, abs=1e-6)


def test_clipscore_does_not_see_a_copyright_strip(root, saved, tmp_path):
    pytest.importorskip("transformers")
    from mircaps_assess.clip import PictureFile, find_model, open_scorer
    from tests.builders import add_street
    from tests.standins.clip import write_clip

    add_street(tmp_path / "in", count=1)
    hide_bottom(root, 20)
    (row,), clip = stored_rows(root), str(write_clip(tmp_path / "clip", ["a street"]))
    said = saved(predictions({"p0": "A street."}))

    result = evaluate_captions(said, Scoring(splits=(row["split"],)), metrics="clipscore", clip_model=clip)

    views = ((PictureFile(row["image"]["path"], hidden), ["A street."]) for hidden in (20, 0))
    cut, whole = np.ravel(list(open_scorer(find_model(clip)).scores(views))) / 100
    assert result.overall.scores["CLIPScore"] == pytest.approx(cut, abs=1e-6)
    assert abs(cut - whole) > 1e-5


def test_an_interrupted_model_run_resumes(streets, tmp_path, monkeypatch):
    asked = []

    def describe(files, *_):
        for at, (path, _) in enumerate(files):
            asked.append(path)
            if len(asked) == 3:
                raise KeyboardInterrupt
            yield at, f"A street called {path.rpartition('/')[2][:-4]}."

    monkeypatch.setattr("mircaps_build.training.describing.describe", describe)
    run, scoring = ModelRun("any", save=tmp_path / "said.json"), Scoring(filters=Filters(streets), splits=("train",))
    with pytest.raises(KeyboardInterrupt):
        evaluate_captions(run, scoring, metrics="bleu")

    result = evaluate_captions(run, scoring, metrics="bleu")

    assert len(asked) == result.overall.pictures + 1
    assert result.overall.scores["BLEU-4"] == pytest.approx(1)
    assert [path.name for path in tmp_path.iterdir()] == ["said.json"]


def test_a_trained_models_predictions_are_made_once(root, tmp_path, monkeypatch):
    from mircaps_core.folder.clean import remove
    from tests.builders import add_street, write

    add_street(tmp_path / "in", count=2)
    runs, model = [], write(tmp_path / "model", {"config.json": "{}"})

    def describe(files, *_):
        runs.append(files)
        return ((at, "A street.") for at in range(len(files)))

    def score():
        return evaluate_captions(ModelRun(str(model)), Scoring(splits=("train", *HELD_OUT)), metrics="bleu")

    monkeypatch.setattr("mircaps_build.training.describing.describe", describe)

    assert score() == score()
    assert len(runs) == 1
    write(model, {"model.safetensors": "trained again"})
    score()
    assert len(runs) == 2
    remove("street")
    add_street(tmp_path / "other", count=2, first_seed=50)
    score()
    assert len(runs) == 3


def test_restricted_images_are_not_sent_to_another_machine(root, tmp_path, monkeypatch):
    from tests.builders import add_street

    add_street(tmp_path / "in", count=2, license="CC-BY-NC-4.0")
    monkeypatch.setattr("mircaps_build.engines.is_this_machine", lambda _: False)
    monkeypatch.setattr("mircaps_build.training.describing.describe", lambda *_: pytest.fail("images were sent"))

    with pytest.raises(MircapsError, match="--send-restricted"):
        evaluate_captions(ModelRun(endpoint="a server"), Scoring(splits=("train", *HELD_OUT)))


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff[{"image_id": "1", "caption": "a red car"}, {"image_id": 2.0, "caption": "blue sky"}]',
        '{"image_id": 1, "caption": "A red car."}\r\n\r\n{"image_id": 2, "caption": "Blue sky!"}\r\n',
        '{\n"annotations": [{"image_id": 1, "caption": "a red car"},\n {"image_id": 2, "caption": "blue sky"}]}',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_predictions_are_read_however_they_were_saved(saved, tmp_path, text, encoding):
    (tmp_path / "said").write_bytes(text.encode(encoding))

    result = evaluate_captions(
        tmp_path / "said", Scoring(references=saved(references({1: ["a red car"], 2: ["blue sky"]})))
    )

    assert (result.overall.pictures, result.overall.scores["METEOR"]) == (2, pytest.approx(1))


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ([], "holds no predictions"),
        (predictions({7: "a"}), "is about a scored row"),
        (predictions({1: "a"}) * 2, "several predictions for 1"),
        ([{"image_id": 1, "text": "a"}], "missing required field `caption`"),
        (predictions({1: "a " * 20_000}), "over 20,000 characters"),
    ],
)
def test_unusable_predictions_are_refused_with_the_cause(saved, said, message):
    with pytest.raises(MircapsError, match=message):
        evaluate_captions(saved(said), Scoring(references=saved(references({1: ["a"]}))))


def test_without_torch_a_served_model_is_scored_by_its_words(streets, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    scoring = Scoring(filters=Filters(streets), splits=HELD_OUT)

    with ChatServer(lambda _: "A street.") as server:
        result = evaluate_captions(ModelRun(endpoint=server.url, save=tmp_path / "said.json"), scoring)

    assert result.overall.scores["BLEU-1"] > 0 and "BERTScore" not in result.overall.scores
    assert server.token_totals in capsys.readouterr().err
    assert any(note.startswith("No BERTScore") and "pip install" in note for note in result.notes)
    with pytest.raises(MircapsError, match="needs torch"):
        evaluate_captions(tmp_path / "said.json", scoring, metrics="bertscore")
