"""A study's results as tables to read, on a page or in a terminal, and as files for further analysis."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from mircaps_assess.report.markup import DASH, Html, document, note, table, tag
from mircaps_assess.review.answers import LEVELS, PAPER_KAPPA, PAPER_PERCENT_YES, QUESTIONS
from mircaps_assess.review.study import Study
from mircaps_assess.review.tables import Agreement, StudyResults, YesShares, band, counted_ratings, results_of
from mircaps_core.folder.files import as_json
from mircaps_core.folder.locks import replace_output
from mircaps_core.folder.ratings import ratings_report_dir
from mircaps_core.selection import Names
from mircaps_core.spreadsheet import csv_bytes

_HEADINGS = {"image": "Images", "region": "Crops"}
_NUMBERS = [f"Q{number}" for number in range(1, len(QUESTIONS) + 1)]
_ROW_NAMES = [*(f"{number} {question.name}" for number, question in zip(_NUMBERS, QUESTIONS, strict=True)), "Overall"]
_PAPER = "Paper"
_ANSWERS = pa.schema(
    {
        **dict.fromkeys(("id", "level", "source", "rater"), pa.string()),
        "model_labelled": pa.bool_(),
        "question": pa.int8(),
        "yes": pa.int8(),
    }
)


class TextTable(NamedTuple):
    """The last row sums up the others."""

    title: str
    remark: str
    head: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class ReviewReport:
    results: StudyResults
    # `results.json` and `answers.csv` lie beside it.
    path: Path


def review_report(study: Study, *, raters: Names = None) -> ReviewReport:
    """Compute the paper's Tables 5, 6, 13 and 14, and write them under `ratings/report/`.

    Args:
        study: From `open_study`.
        raters: Count only these people. Models are always reported, apart from people.
    """
    results, home = results_of(study, raters), ratings_report_dir(study.folder)
    rows = [
        (item.id, item.level, item.source, rating.rater, rating.by_model, rating.question, int(bool(rating.answer)))
        for number, rating in counted_ratings(study, raters, Counter())
        for item in [study.items[number]]
    ]
    answers = pa.Table.from_pylist([dict(zip(_ANSWERS.names, row, strict=True)) for row in sorted(rows)], _ANSWERS)
    replace_output(home / "answers.csv", [csv_bytes(answers)])
    replace_output(home / "results.json", [as_json(results)])
    replace_output(home / "report.html", [report_html(results).encode()])
    return ReviewReport(results, home / "report.html")


def remarks(results: StudyResults) -> list[str]:
    left_out = [f"Kept, but not counted: {count:,} answers {reason}." for reason, count in results.left_out.items()]
    return [*results.notes, *left_out, *(() if results.people else ["Nobody has rated this sample yet."])]


def text_tables(results: StudyResults) -> Iterator[TextTable]:
    people = results.people
    if people:
        columns = []
        for level, own in people.items():
            columns += [[_HEADINGS[level], *_percent(own.scores)], [_PAPER, *map(_fixed, PAPER_PERCENT_YES[level])]]
        given = " and ".join(f"{own.scores.answers[-1]:,} on {_HEADINGS[at].lower()}" for at, own in people.items())
        yield _by_question("Table 5: answers that were yes, in percent", f"People's answers: {given}.", columns)
    for level, own in people.items():
        if own.agreement:
            yield _agreement_table(level, own.agreement)
    for level, own in people.items():
        title = f"Table {13 + LEVELS.index(level)}: each rater's share of yes, {_HEADINGS[level].lower()}"
        yield _by_name(title, "Rater", [*own.raters.items(), ("All", own.scores)])
    for level, own in people.items():
        if len(own.sources) > 1:
            title = f"Each source's share of yes, {_HEADINGS[level].lower()}"
            yield _by_name(title, "Source", [*own.sources.items(), ("All", own.scores)])
    for model, levels in results.model_labelled.items():
        columns = []
        for level, judged in levels.items():
            columns.append([_HEADINGS[level], *_percent(judged.scores)])
            if judged.like_people.answers[-1]:
                columns.append(["Same as people", *_percent(judged.like_people)])
        remark = f"{sum(judged.scores.answers[-1] for judged in levels.values()):,} answers by a model, not by people."
        yield _by_question(f"Model-labelled: yes in percent, {model}", remark, columns)


def report_html(results: StudyResults) -> str:
    def section(each: TextTable) -> Html:
        papers = {at for at, heading in enumerate(each.head) if heading.startswith(_PAPER)}
        rows = [
            [tag("span.paper.alone", cell) if at in papers else cell for at, cell in enumerate(row)]
            for row in each.rows
        ]
        return tag("section", tag("h2", each.title), note(each.remark), table(each.head, rows[:-1], rows[-1]))

    asked = (tag("li", tag("b", question.name, ". "), question.text) for question in QUESTIONS)
    body = [
        tag("h1", "Rating study"),
        tag("p", [tag("small", remark, " ") for remark in remarks(results)]),
        map(section, text_tables(results)),
        tag("section", tag("h2", "Table 4: the questions"), tag("ol", asked)),
        tag("footer", "Made by mircaps review. The paper is MIRCaps (Roberto and Kim, arXiv 2606.21419)."),
    ]
    return document("Rating study", body)


def _fixed(value: float | None, scale: float = 1) -> str:
    return DASH if value is None else f"{value * scale:.2f}"


def _percent(scores: YesShares) -> list[str]:
    return list(map(_fixed, scores.percent_yes))


def _agreement_table(level: str, rows: list[Agreement]) -> TextTable:
    columns = [
        ["Kappa", *(DASH if row.kappa is None else f"{row.kappa:z.4f}" for row in rows)],
        ["Band", *(row.band or ("all alike" if row.observed else DASH) for row in rows)],
        ["Agreeing, %", *(_fixed(row.observed, 100) for row in rows)],
        ["Items", *(f"{row.items:,}" for row in rows[:-1]), ""],
        [_PAPER, *(f"{kappa:.4f}" for kappa in PAPER_KAPPA[level])],
        [f"{_PAPER}'s band", *map(band, PAPER_KAPPA[level])],
    ]
    remark = "Over the items that every rater answered, with Landis and Koch's bands. Overall is the mean."
    return _by_question(f"Table 6: Fleiss' kappa, {_HEADINGS[level].lower()}", remark, columns)


def _by_question(title: str, remark: str, columns: list[list[str]]) -> TextTable:
    head, *rows = map(list, zip(["Question", *_ROW_NAMES], *columns, strict=True))
    return TextTable(title, remark, head, rows)


def _by_name(title: str, heading: str, named: list[tuple[str, YesShares]]) -> TextTable:
    rows = [
        [name, *(_fixed(percent, 0.01) for percent in scores.percent_yes[:-1]), f"{scores.answers[-1]:,}"]
        for name, scores in named
    ]
    return TextTable(title, "", [heading, *_NUMBERS, "Answers"], rows)
