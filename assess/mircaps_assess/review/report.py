"""A study's results as tables to read, on a page or in a terminal, and as files for further analysis."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from mircaps_assess.report.markup import DASH, Html, document, note, table, tag
from mircaps_assess.review.answers import LEVELS, PAIRWISE_QUESTION, PAPER_KAPPA, PAPER_PERCENT_YES, QUESTIONS
from mircaps_assess.review.comparison import Comparison, WinRate, points_of
from mircaps_assess.review.study import Study, sample_path
from mircaps_assess.review.tables import Agreement, StudyResults, YesShares, band, counted_ratings, results_of
from mircaps_core.arguments import Names
from mircaps_core.folder.files import as_json
from mircaps_core.folder.locks import replace_output
from mircaps_core.folder.ratings import ratings_report_dir
from mircaps_core.printable import counted
from mircaps_core.spreadsheet import csv_bytes

_HEADINGS = {"image": "Images", "region": "Crops"}
_NUMBERS = [f"Q{number}" for number in range(1, len(QUESTIONS) + 1)]
_ROW_NAMES = [*(f"{number} {question.name}" for number, question in zip(_NUMBERS, QUESTIONS, strict=True)), "Overall"]
_PAPER = "Paper"
_ANSWERS = {**dict.fromkeys(("id", "level", "source", "rater"), pa.string()), "model_labelled": pa.bool_()}


class TextTable(NamedTuple):
    """Except in a pairwise study, the last row sums up the others."""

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
    """Write the paper's Tables 5, 6, 13 and 14, or the win rates of a pairwise study, under `ratings/report/`.

    Args:
        study: From `open_study`.
        raters: Count only these people. Models are always reported, apart from people.
    """
    results, home, sets = results_of(study, raters), ratings_report_dir(study.folder), study.sample.compare
    if sets:
        home /= sample_path(study.folder, sets).stem
    schema = pa.schema(_ANSWERS | ({"better": pa.string()} if sets else {"question": pa.int8(), "yes": pa.int8()}))
    rows = []
    for number, rating in counted_ratings(study, raters, Counter()):
        item = study.items[number]
        answer: tuple[object, ...] = (rating.question, int(bool(rating.answer)))
        if sets:
            answer = ({1: sets[0], 0.5: "", 0: sets[1]}[points_of(item, rating)],)
        rows.append((item.id, item.level, item.source, rating.rater, rating.by_model, *answer))
    answers = pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in sorted(rows)], schema)
    replace_output(home / "answers.csv", [csv_bytes(answers)])
    replace_output(home / "results.json", [as_json(results)])
    replace_output(home / "report.html", [report_html(results).encode()])
    return ReviewReport(results, home / "report.html")


def remarks(results: StudyResults) -> list[str]:
    left_out = [
        f"Kept, but not counted: {counted(count, 'answer')} {reason}." for reason, count in results.left_out.items()
    ]
    rated = results.people or (results.comparison and results.comparison.people)
    return [*results.notes, *left_out, *(() if rated else ["Nobody has rated this sample yet."])]


def text_tables(results: StudyResults) -> Iterator[TextTable]:
    if results.comparison:
        yield from _comparison_tables(results.comparison)
    people = results.people
    if people:
        columns = []
        for level, own in people.items():
            columns += [[_HEADINGS[level], *_percent(own.scores)], [_PAPER, *map(_fixed, PAPER_PERCENT_YES[level])]]
        given = " and ".join(f"{own.scores.answers[-1]:,} on {_HEADINGS[at].lower()}" for at, own in people.items())
        yield _by_question("Table 5: answers that were yes, in percent", f"People's answers: {given}.", columns)
    for level, own in people.items():
        if own.agreement:
            yield _agreement_table(level, own.agreement, [name for name in own.raters if name in results.kappa_raters])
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
        answers = sum(judged.scores.answers[-1] for judged in levels.values())
        remark = f"{counted(answers, 'answer')} by a model, not by people."
        yield _by_question(f"Model-labelled: yes in percent, {model}", remark, columns)


def report_html(results: StudyResults) -> str:
    def section(each: TextTable) -> Html:
        papers = {at for at, heading in enumerate(each.head) if heading.startswith(_PAPER)}
        rows = [
            [tag("span.paper.alone", cell) if at in papers else cell for at, cell in enumerate(row)]
            for row in each.rows
        ]
        drawn = table(each.head, rows) if results.comparison else table(each.head, rows[:-1], rows[-1])
        return tag("section", tag("h2", each.title), note(each.remark), drawn)

    asked = [
        tag("h2", "Table 4: the questions"),
        tag("ol", (tag("li", tag("b", name, ". "), text) for name, text in QUESTIONS)),
    ]
    papers = "The paper is MIRCaps (Roberto and Kim, arXiv 2606.21419)."
    if results.comparison:
        asked = [tag("h2", "The question"), tag("p", PAIRWISE_QUESTION.text)]
        papers = "The study follows section 5.1 of DenseWorld-1M (Li et al., arXiv 2506.24102)."
    body = [
        tag("h1", "Rating study"),
        tag("p", [tag("small", remark, " ") for remark in remarks(results)]),
        map(section, text_tables(results)),
        tag("section", asked),
        tag("footer", f"Made by mircaps review. {papers}"),
    ]
    return document("Rating study", body)


def _comparison_tables(comparison: Comparison) -> Iterator[TextTable]:
    first, second = comparison.sets

    def row(name: str, level: str, own: WinRate) -> list[str]:
        low, high = own.interval
        verdict = first if low > 0.5 else second if high < 0.5 else "undecided"
        counts = (f"{count:,}" for count in (own.items, own.wins, own.ties, own.losses))
        return [f"{name}{_HEADINGS[level]}", *counts, f"{own.rate:.1%}", f"{low:.1%} to {high:.1%}", verdict]

    head = ["", "Items", "Wins", "Ties", "Losses", "Win rate", "95% interval", "Better"]
    if comparison.people:
        remark = "A tie counts half, and each item once. A set is called better only if the interval leaves out 50%."
        yield TextTable(
            f"{first} against {second}", remark, head, [row("", *each) for each in comparison.people.items()]
        )
    for title, parts, least in (
        ("By source", comparison.sources, 2),
        ("By rater", comparison.raters, 2),
        ("Model-labelled, not by people", comparison.model_labelled, 1),
    ):
        if len(parts) >= least:
            rows = [row(f"{name}: ", *each) for name, levels in parts.items() for each in levels.items()]
            yield TextTable(f"{title}: {first} against {second}", "", head, rows)


def _fixed(value: float | None, scale: float = 1) -> str:
    return DASH if value is None else f"{value * scale:.2f}"


def _percent(scores: YesShares) -> list[str]:
    return list(map(_fixed, scores.percent_yes))


def _agreement_table(level: str, rows: list[Agreement], raters: list[str]) -> TextTable:
    columns = [
        ["Kappa", *(DASH if row.kappa is None else f"{row.kappa:z.4f}" for row in rows)],
        ["Landis-Koch", *(row.band or ("all alike" if row.observed else DASH) for row in rows)],
        ["Agreeing, %", *(_fixed(row.observed, 100) for row in rows)],
        ["Items", *(f"{row.items:,}" for row in rows[:-1]), ""],
        [_PAPER, *(f"{kappa:.4f}" for kappa in PAPER_KAPPA[level])],
        [f"{_PAPER}'s band", *map(band, PAPER_KAPPA[level])],
    ]
    remark = f"Over the items that all of {', '.join(raters)} answered. Overall is the mean."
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
