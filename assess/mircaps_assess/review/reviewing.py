"""`mircaps review`: the study's steps, as the keywords ask for them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Unpack

from mircaps_assess.review import exchange, judging, rating_page
from mircaps_assess.review.exchange import Merged
from mircaps_assess.review.report import ReviewReport, remarks, review_report, text_tables
from mircaps_assess.review.study import Study, open_study
from mircaps_assess.view.server import LocalServer
from mircaps_build import ModelOptions
from mircaps_core.arguments import (
    File,
    FilterAndModelKeywords,
    FilterKeywords,
    ModelKeywords,
    Names,
    among,
    one_or_many,
    with_keywords,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.store import Root
from mircaps_core.printable import Printable, count_lines, counted, table_lines


@dataclass
class Reviewed(Printable):
    """A step that was not asked for is None. `server` is the rating page: it has `url`, `wait()` and `close()`."""

    study: Study
    merged: Merged | None = None
    judged: judging.Judged | None = None
    # The file, and how many answers it holds.
    exported: tuple[File, int] | None = None
    report: ReviewReport | None = None
    server: LocalServer | None = None

    def lines(self, *, tables: bool = True) -> Iterator[str]:
        if self.merged:
            yield from _merge_summary(self.merged)
        if judged := self.judged:
            answers = counted(judged.answered, "answer")
            yield f"{judged.rater} gave {answers}; {judged.already_answered:,} had been given before."
            yield from count_lines({f"unanswered: {reason}": count for reason, count in judged.unanswered.items()})
        if self.exported:
            yield f"Saved the sample and {counted(self.exported[1], 'answer')} in {self.exported[0]}"
        if self.report:
            yield from _tables(self.report) if tables else ()
            yield f"Report: {self.report.path}"
        if self.server:
            yield from (*self.study.summary(), f"The study is at {self.server.url}")


@with_keywords
def review(
    *,
    rater: Names = None,
    port: int = 0,
    browser: bool = True,
    seed: int | None = None,
    per_source: int | None = None,
    compare: Sequence[str] | None = None,
    redraw: bool = False,
    report: bool = False,
    export: File | None = None,
    merge: File | Iterable[File] | None = None,
    judge: str | None = None,
    limit: int | None = None,
    root: Root = None,
    **keywords: Unpack[FilterAndModelKeywords],
) -> Reviewed:
    """Rate captions as in the paper's study, or choose between two caption sets, and compute the tables.

    Without `report`, `export`, `merge` or `judge`, it starts the rating page in the background.

    Args:
        rater: Who rates; without it the page asks. For the tables and `export`: whom to count.
        port: The port on 127.0.0.1; by default any free one.
        browser: Open the page, if this machine has a screen.
        seed: Chooses the sample. At first 0, later the study's.
        per_source: Images from each source, and as many crops. At first 142 (100 with `compare`), later the study's.
        compare: Two caption sets, or one and `imported`, for a blind pairwise study. Each pair has its own study.
        redraw: Draw anew, from the folder as it is now; with `merge`, take the files' sample. No rating is deleted.
        report: Compute and write the paper's Tables 5, 6, 13 and 14, or the win rates.
        export: Save the sample and the ratings in this file, for another machine.
        merge: Such files, whose ratings are added to the folder's.
        judge: A model that answers the questions: a Hub id, a folder or a served name.
        limit: The judge gets only the first so many items.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
    """
    models, chosen = among(keywords, ModelKeywords), among(keywords, FilterKeywords)
    if not judge and (limit is not None or any(models.values())):
        raise MircapsError("The model options are for --judge. Add --judge MODEL, or leave them out.")
    raters, tables = one_or_many(rater), bool(report or merge or judge)
    if not (tables or export) and len(raters) > 1:
        raise MircapsError("Give one --rater, or none: the page then asks each person for a name.")
    merged = exchange.merge_ratings(merge, root, redraw=redraw) if merge else None
    if merged:
        compare, redraw = compare or merged.compare, False
    study = open_study(root, seed=seed, per_source=per_source, compare=compare, redraw=redraw, **chosen)
    done = Reviewed(study, merged)
    if judge:
        done.judged = judging.judge(done.study, ModelOptions(model=judge, **models), limit=limit)
        if not done.judged.answered + done.judged.already_answered:
            raise MircapsError(f"{done}\nThe model answered no question. Put that right, or try another model.")
    if export:
        done.exported = export, exchange.export_ratings(done.study, export, raters=raters)
    if tables:
        done.report = review_report(done.study, raters=raters or None)
    elif not export:
        done.server = rating_page.review(done.study, rater=next(iter(raters), None), port=port, browser=browser)
    return done


def _merge_summary(merged: Merged) -> list[str]:
    lines = [f"Merged {counted(merged.new, 'new answer')}; {merged.known:,} had been merged before."]
    if merged.raters:
        lines.append(f"Raters in the files: {', '.join(merged.raters)}.")
    if merged.corrected:
        lines.append(f"Answers that their rater has corrected since an earlier file: {merged.corrected:,}.")
    if differing := merged.replaced + merged.outdated:
        lines.append(
            f"Answers that differ under one rater's name: {differing:,}. The later ones count "
            f"({merged.replaced:,} from the files). Two people must not share a name."
        )
    if merged.sample_adopted:
        lines.append("This folder now uses the merged study's sample.")
    return lines


def _tables(report: ReviewReport) -> Iterator[str]:
    for table in text_tables(report.results):
        yield table.title
        yield from table_lines([table.head, *table.rows], right=range(1, len(table.head)), indent="  ")
        yield f"  {table.remark}\n" if table.remark else ""
    yield from remarks(report.results)
