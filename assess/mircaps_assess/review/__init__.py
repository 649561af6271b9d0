"""The paper's rating study, and a blind pairwise one: sample, page, merging, a model as judge, tables."""

from mircaps_assess.review.exchange import export_ratings, merge_ratings
from mircaps_assess.review.judging import judge
from mircaps_assess.review.rating_page import review
from mircaps_assess.review.report import review_report
from mircaps_assess.review.study import open_study

__all__ = ["export_ratings", "judge", "merge_ratings", "open_study", "review", "review_report"]
