import pytest

from tests.real_models import downloadable

pytestmark = pytest.mark.slow


def encoder(name, *, tuned_layer):
    downloadable(name)
    from mircaps_assess.evaluation.bert import TextEncoder

    return TextEncoder(name, "cpu", tuned_layer=tuned_layer)


def test_roberta_ranks_a_copy_above_a_paraphrase_above_another_scene():
    roberta = encoder("FacebookAI/roberta-base", tuned_layer=True)
    from mircaps_assess.evaluation.bert import bert_scores

    reference = "A red bus waits at the station."
    systems = [[reference], ["A crimson coach is waiting at the stop."], ["Two gulls fly over grey water."]]

    copy, paraphrase, other = bert_scores(roberta, systems, [[reference]])[:, 0]

    assert copy == pytest.approx(1)
    assert copy > paraphrase + 0.02 > other + 0.04


def test_bert_finds_phrases_for_one_thing_more_alike_than_for_two():
    bert = encoder("google-bert/bert-base-uncased", tuned_layer=False)
    from mircaps_assess.evaluation.bert import phrase_similarities

    alike, unlike = phrase_similarities(bert, [("a red bus", "the red coach"), ("a red bus", "thick smoke")])

    assert alike > max(unlike, 0.5)
