"""Scores of captions, detections, grounded captions and referring masks, with bootstrap intervals."""

from mircaps_assess.evaluation.captions import evaluate_captions
from mircaps_assess.evaluation.detection import evaluate_detection
from mircaps_assess.evaluation.evaluating import evaluate
from mircaps_assess.evaluation.grounded import evaluate_grounded
from mircaps_assess.evaluation.predicting import ModelRun
from mircaps_assess.evaluation.referring import evaluate_referring
from mircaps_assess.evaluation.result import Evaluation, Scoring

__all__ = [
    "Evaluation",
    "ModelRun",
    "Scoring",
    "evaluate",
    "evaluate_captions",
    "evaluate_detection",
    "evaluate_grounded",
    "evaluate_referring",
]
