import json
import re
from collections import Counter
from xml.etree import ElementTree

import datasets
import msgspec
import pytest
from huggingface_hub import DatasetCard

from mircaps_assess import assess
from mircaps_card import publish
from mircaps_card.card.facts import COLUMNS, Tally
from mircaps_card.card.markup import category_chart
from mircaps_card.card.readme import readme
from mircaps_core.assessment import assessment_path, read_assessment
from mircaps_core.catalogue import CATALOGUE
from mircaps_core.folder.commit import open_folder
from mircaps_core.published import PUBLISHED, parse_release
from tests.dataset_card.folders import REPO, add_source, published_rows
from tests.standins.hosts import refuse_other_machines


def test_the_card_has_valid_metadata_and_the_counts_of_the_files(staged):
    card = DatasetCard.load(staged / "README.md")

    assert [config["config_name"] for config in card.data["configs"]] == list(PUBLISHED)
    assert (card.data.license, card.data.size_categories) == ("other", ["n<1K"])
    assert "32 images, with 64 boxes, 32 image captions, 64 region captions and 26 grounded captions" in card.text
    assert "Of the images, 16 may not" in card.text and "| car | 32 |" in card.text
    assert "It draws on 4 of the 13 sources of the [MIRCaps paper]" in card.text
    for config in PUBLISHED:
        splits = Counter(row["split"] for row in published_rows(staged, config))
        assert re.search(
            rf"\| `{config}` \|.*\| {splits['train']} \| {splits['validation']} \| {splits['test']} \|", card.text
        )


def test_the_card_credits_its_sources_and_explains_every_column(staged):
    text = (staged / "README.md").read_text()

    for source in ("ppe", "crowdhuman", "dfire", "coco2014"):
        assert CATALOGUE[source].homepage in text and CATALOGUE[source].citation in text
    assert "# MIRCaps, version 1.0.0" in text and "2606.21419" in text
    assert {name for schema in PUBLISHED.values() for name in schema.names} == COLUMNS.keys()


def test_the_papers_figures_are_quoted_only_beside_its_captions(staged):
    release, total = parse_release((staged / "release.json").read_bytes(), ""), Tally()
    total["origins"]["zenodo:1"] = 1

    text = readme(release, total, None)

    assert "Quoted from the paper" in next(part for part in text.split("\n\n") if "28.50" in part)
    assert "model-labelled" in text and "28.50" not in (staged / "README.md").read_text()


def test_the_card_of_a_users_own_images_claims_nothing_of_the_paper(root, hub):
    add_source(root, "site", 0, 2)

    publish("lab/site-safety", "1.0.0", include="site", root=root)

    files = hub.files("lab/site-safety")
    text = (files["README.md"] + files["croissant.json"]).decode()
    assert "# site-safety, version 1.0.0" in text
    for words in (
        "paper",
        "2606.21419",
        "odel-labelled",
        "surveillance",
        "CCTV",
        "restricted",
        "# MIRCaps",
        "leaks` is",
    ):
        assert words not in text


def test_a_title_and_description_stay_text_and_last_into_later_versions(root, hub):
    add_source(root, "site", 0, 1)
    words = {"title": "Site <b>safety</b>", "description": "Helmets at\nC:\\Site $x.\n\n# No [heading](x)"}

    publish(REPO, "1.0.0", include="site", root=root, **words)
    publish(REPO, "1.1.0", include="site", root=root)

    card = DatasetCard(hub.files(REPO)["README.md"].decode())
    page = pytest.importorskip("markdown_it").MarkdownIt().render(card.text)
    assert card.data.pretty_name == words["title"] and "<h1>Site &lt;b&gt;safety&lt;/b&gt;, version 1.1.0</h1>" in page
    assert "<p>Helmets at C:\\Site $x.</p>\n<p># No [heading](x)</p>" in page


def test_the_cards_python_runs(staged):
    loaded = []

    def load_staged(repo, *arguments, revision, **options):
        assert (repo, revision) == (REPO, "v1.0.0")
        loaded.append(next(iter(datasets.load_dataset(str(staged), *arguments, **options | {"streaming": True}))))

    for code in re.findall(r"```python\n(.*?)```", (staged / "README.md").read_text(), re.DOTALL):
        exec(code.replace("from datasets import load_dataset", ""), {"load_dataset": load_staged})

    assert len(loaded) == 7 and loaded[-1].keys() == {"image_id", "captions"}


def test_a_users_class_name_stays_text_in_the_card_and_the_chart(root, tmp_path):
    add_source(root, "ppe", 0, 1, files={"classes.txt": "<b>|[x](y)&\nhttps://a.example www.b.example </td></tr>\n"})

    publish(REPO, "1.0.0", dry_run=True, out=tmp_path / "out", root=root)

    text = (tmp_path / "out" / "README.md").read_text()
    assert "<b>" not in text and "[x](y)" not in text and "| &#60;b&#62;&#124;&#91;x&#93;(y)&#38; | 1 |" in text
    assert "https://a.example" not in text and "www.b" not in text and "b.example" in text
    assert "<b>|[x](y)&" in ElementTree.parse(tmp_path / "out" / "categories.svg").getroot().itertext()


def test_an_assessed_folder_gives_figures_for_its_published_sources_only(root, tmp_path):
    add_source(root, "ppe", 0, 2)
    add_source(root, "private", 10, 1)
    assess(root=root, clip=False, quality=False)
    folder = open_folder(root)
    assessment_path(folder).write_bytes(
        msgspec.json.encode(msgspec.structs.replace(read_assessment(folder), clip_model="runs/ann/tuned-clip"))
    )

    publish(REPO, "1.0.0", dry_run=True, out=tmp_path / "out", root=root)

    quality = (tmp_path / "out" / "README.md").read_text().partition("## Quality")[2].partition("\n## ")[0]
    brightness = read_assessment(open_folder(root)).sources["ppe"].measures["brightness"].mean
    assert f"| `ppe` | 4.00 | {brightness:.2f} |" in quality and "private" not in quality
    assert "CLIPScore uses tuned-clip." in quality


def test_the_chart_scales_its_bars_and_folds_a_long_tail():
    chart = ElementTree.fromstring(
        category_chart(Counter({"person": 400, "car": 200} | dict.fromkeys(map(str, range(30)), 1)))
    )

    _background, person, car, *rest = (int(bar.get("width")) for bar in chart.findall("{*}rect"))
    assert person == 2 * car and len(rest) == 18 and "13 other categories" in chart.itertext()


def test_croissant_has_what_the_specification_requires_and_reads_the_rows(staged, monkeypatch):
    mlcroissant = pytest.importorskip("mlcroissant")
    refuse_other_machines(monkeypatch)

    dataset = mlcroissant.Dataset(staged / "croissant.json", mapping={"repo": staged})

    required = {"@context", "@type", "conformsTo", "name", "description", "license", "url", "creator", "datePublished"}
    described = json.loads((staged / "croissant.json").read_text())
    assert required <= described.keys() and described["creator"]["name"] == "lab"
    assert not dataset.metadata.issues.errors and not dataset.metadata.issues.warnings
    for config in ("grounded_restricted", "region", "image"):
        records, rows = list(dataset.records(config)), published_rows(staged, config)
        found = sorted(
            (record[f"{config}/image_id"].decode(), record[f"{config}/split"].decode()) for record in records
        )
        assert found == [(row["image_id"], row["split"]) for row in rows]
    assert records[0]["image/image"].size == (96, 64) and records[0]["image/captions"][0].startswith(b"A street")
