"""From a model's answer to a caption, or to the reason why it is none."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from enum import StrEnum
from itertools import takewhile
from typing import Self

from mircaps_build.captioning.recipe import Aspect, Form
from mircaps_build.engines import Reply
from mircaps_build.engines.interface import Finish
from mircaps_build.engines.stops import after_thoughts, sentences_in
from mircaps_build.runs.views import MARK_COLOUR, View
from mircaps_build.verification.things import content_words, stem, without_clause_about, words_of
from mircaps_core.text.cleanse import cleanse


class Reason(StrEnum):
    """Why a caption, description or mask is missing. The code is stored; the `text` is only ever shown."""

    text: str

    def __new__(cls, code: str, text: str) -> Self:
        member = str.__new__(cls, code)
        member._value_, member.text = code, text
        return member

    NOT_APPLICABLE = "not_applicable", "skipped: the aspect does not apply"
    UNKNOWN_FACT = "unknown_fact", "skipped: its prompt needs a box or a name, and there is none"
    TOO_UNCLEAR = "too_unclear", "skipped: the box is too small or unclear to show it"
    CROWDED = "crowded", "skipped: a model this small cannot tell the box from its neighbours"
    UNVERIFIED = "unverified", "dropped: the pixels do not bear it out"
    REPEAT = "repeat", "dropped: repeats another caption"
    GUESS = "guess", "dropped: the model says the same without the pixels"
    LABELS = "labels", "dropped: only lists the labels"
    OFF_TOPIC = "off_topic", "dropped: not about its aspect"
    UNNAMED = "unnamed", "dropped: does not name its subject"
    ABOUT_THE_VIEW = "about_the_view", "dropped: speaks of the outline or the crop"
    QUOTATION = "quotation", "dropped: quotes text, which a model this small invents"
    INCONSISTENT = "inconsistent", "dropped: most of its sentences are not borne out"
    NO_PIXELS = "no_pixels", "dropped: the segmenter found nothing in the box"
    REFUSAL = "refusal", "failed: a refusal"
    LOOP = "loop", "failed: a loop"
    CUT_OFF = "cut_off", "failed: cut off"
    EMPTY = "empty", "failed: no sentence"
    ERROR = "error", "failed: no answer"

    @property
    def final(self) -> bool:
        """Whether the model has had its say about an aspect. If not, the next run asks again."""
        return self not in (Reason.REFUSAL, Reason.LOOP, Reason.CUT_OFF, Reason.EMPTY, Reason.ERROR)


def explained(stored: str) -> str:
    """The text for a stored reason. Format 1 stored the text itself."""
    return next((reason.text for reason in Reason if reason == stored), stored)


_LATER_THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL | re.IGNORECASE)
_MARKUP = re.compile(r"[*`#]+|<\|[^<>]*\|>|</?answer>")
_LABEL = re.compile(r"\A\W*(?:(?:sure|certainly|okay|here(?:'s| is))\b[^:]*|caption|answer|assistant)\s*:\s*", re.I)
_PREAMBLE = re.compile(
    r"\A(?:in (?:this|the) (?:image|picture|photo),? (?:(?:we|i|you) can see|there (?:is|are))"
    r"|th(?:is|e) (?:image|picture|photo|close-up) (?:shows|depicts|features)|a (?:close-up|picture|photo) of) ",
    re.IGNORECASE,
)
_REFUSAL = re.compile(
    r"\b(?:i(?:'m| am) (?:sorry|unable|not able|afraid)|i (?:can ?not|can't|won't|do not|don't|apologi[sz]e)"
    r"|as an ai|language model|unable to (?:see|view|help|assist|provide|describe|identify|process))\b"
    r"|\A(?:sorry|unfortunately|please)\b"
)
# Talk about the task: a thought without its tags, a question back, or the prompt again.
_CHATTER = re.compile(
    r"\bi(?:'(?:m|ll|d|ve)| (?:am|can|could|will|would|need|should|think))\b|\blet(?:'s| me)\b|\bwe need to\b"
    r"|\bthe user (?:wants|asks|asked|is asking)\b|\A(?:okay|got it|write|describe|answer in|begin your)\b|\?\Z"
)
_NOT_APPLICABLE = re.compile(
    r"\A\W*(?:none|n/a|nothing|unknown)\W*\Z|\b(?:not applicable|does not apply|doing nothing|not doing anything"
    r"|not performing any|(?:not possible|impossible|difficult|hard) to (?:determine|say|tell|identify)"
    r"|(?:cannot|can't) be (?:determined|identified|described|made out)"
    r"|too (?:blurry|blurred|small|dark|unclear) to (?:see|tell|make out|describe|identify|determine|discern)"
    r"|(?:image|picture|photo) (?:does not|doesn't) (?:contain|show|depict|include|provide)"
    r"|(?:is|are) not (?:clearly )?(?:visible|discernible|specified))\b"
    r"|\A(?:there (?:is|are) )?no [^,]* in th(?:e|is) (?:\w+ )?(?:image|picture|photo)\W*\Z"
)
_VAGUE = re.compile(r"\b(?:main|primary|central) (?:object|subject|focus)|\Athe (?:object|subject)\b|bounding box")
_DENIED = re.compile(r"\b(?:no|not an?) \w+")
_DANGLING = re.compile(
    r"\b(?:a|an|the|and|or|with|of|is|are|has|have|to|than|its|their|wearing|looks?|for|from|into|near|that|which|while"
    r"|(?:is|are) (?:putting|holding|carrying|using|placing|taking|making|having|getting|being|giving|in|at))\W*\Z"
)
_IN_THE_IMAGE = re.compile(
    r" (?:is|are) (?:(?:shown|seen|visible|present|pictured|depicted) in th(?:e|is) (?:image|picture|photo)|shown)"
    r"(?=\.\Z)"
)
_CAMERA = r"camera angle|time ?stamp|watermark|overlay|(?:cctv|surveillance|camera|security) (?:footage|feed|video)"
# What the dataset's image does not have, or what is only true of the camera.
_OF_THE_VIEW: dict[View, re.Pattern[str]] = {
    "plain": re.compile(rf"\b(?:{_CAMERA})", re.I),
    "marked": re.compile(
        rf"\b(?:{_CAMERA}|{MARK_COLOUR}|rectangle|outlin\w+|highlight\w+|(?:pink|purple) (?:box|frame|border))", re.I
    ),
    "focused": re.compile(
        rf"\b(?:{_CAMERA}|(?:back|fore)ground|backdrop|gr[ae]y(?: colou?r\w*)? (?:surface|area|wall|sky|floor|space)"
        r"|greyed|grayed|cut[- ]?out|cropped|isolated|silhouette|torn|floating|in the air|cartoon|drawing"
        r"|on (?:an?|the) (?:\w+ ){0,2}(?:road|street|ground|floor|surface|table)\b)",
        re.I,
    ),
}
# Quoted words, words that announce a text, figures, and names or capitals inside a sentence.
_LETTERING = re.compile(
    r"""["\u201c]\W*(\w+)|(?<!\w)'(\w+)|\b(says|reads|words?|letters?|named?|called|titled?|brand|author)\b"""
    r"|\b(number(?! of)|\w*\d\d\w*)\b"
    r"|(?<=[\w,] )(?!(?:TV|SUV|T|I)s?\b)([A-Z]\w*)"
)
_LIST_ITEM = re.compile(r"(?:\A|(?<=, )|(?<=\band )|(?<=\bof ))(?:an?|many) (\w+(?: \w+)?)(?=,| and |\.\Z)")
_TURN = re.compile(r"(?:\A|(?<=\s))(?:q|a|question|answer)\s*:\s*", re.I)
_FEWEST_LISTED = 3
_STUTTER = re.compile(r"(\S{1,4}?)\1{5}")
_FEWEST_WORDS = 3
_MOST_OVERLAP = 2 / 3
_EMPTY_WORDS = content_words("image picture photo scene setting color colour visible object wearing")


def sentence_of(reply: Reply) -> str:
    """The reply without thoughts, markup and preamble, cleansed."""
    text = _LABEL.sub("", _MARKUP.sub("", after_thoughts(_LATER_THOUGHT.sub("", reply.text))).strip())
    if quoted := re.fullmatch(r'["\u201c]([^"\u201c\u201d]*)["\u201d]\.?', text):
        text = quoted[1]
    return cleanse(_PREAMBLE.sub("", text))


def statements_of(reply: Reply, form: Form) -> list[str]:
    """The sentences of an answer, each of which is judged alone. A question stays with its answer's first."""
    if form == "sentence":
        return [sentence_of(reply)]
    text = _TURN.sub("", _MARKUP.sub("", after_thoughts(_LATER_THOUGHT.sub("", reply.text))))
    sentences = [sentence_of(Reply(each, "stop")) for each in sentences_in(_LABEL.sub("", text))]
    sentences = list(filter(None, sentences[:-1] if reply.finish == "length" else sentences))
    if form == "paragraph":
        return sentences or [""]
    # A second question would go on without its answer being a part of this one.
    answer = list(takewhile(lambda each: not each.endswith("?"), sentences[1:]))
    return [f"{sentences[0]} {answer[0]}", *answer[1:]] if answer and sentences[0].endswith("?") else [""]


def without_the_unseen(sentence: str, view: View, *, given: str | None, forbids: str = "") -> tuple[str, Reason | None]:
    """Less a closing clause about the view, or one that the aspect `forbids`; or else with the reason for a blank.

    With the prompt as `given`, the same goes for any lettering or proper name that the prompt does not have.
    """
    sentence = _IN_THE_IMAGE.sub("", sentence) if sentence.startswith(("A ", "An ")) else sentence
    while True:
        lettering = (each[each.lastindex or 0] for each in _LETTERING.finditer(sentence) if given is not None)
        if found := _OF_THE_VIEW[view].search(sentence):
            words, reason = found[0], Reason.ABOUT_THE_VIEW
        elif forbids and (found := re.search(forbids, sentence, re.I)):
            words, reason = found[0], Reason.OFF_TOPIC
        elif words := next((word for word in lettering if not re.search(rf"\b{word}\b", given or "")), ""):
            reason = Reason.QUOTATION
        else:
            return sentence, None
        if not (shorter := without_clause_about(sentence, words)) or fault_of(shorter, "stop"):
            return sentence, reason
        sentence = shorter


def lists_labels(sentence: str, labels: Collection[str]) -> bool:
    """Whether it gives the prompt's list back: "A book, a pizza, a cup and a chair"."""
    items = _LIST_ITEM.findall(sentence.lower())
    return sum(item in labels for item in items) >= _FEWEST_LISTED or (len(items) > len(set(items)) > 1)


def says_the_same(sentence: str, other: str, names: Collection[str]) -> bool:
    return _news_in(sentence, names) == _news_in(other, names)


def fault_of(sentence: str, finish: Finish) -> Reason | None:
    """What keeps an answer from being a sentence at all."""
    # Quotations and single capitals are what a sign says, not the model.
    plain = re.sub(r'"[^"]*"|\u201c[^\u201d]*\u201d|(?<=\w )\b[A-HJ-Z]\b', "x", sentence).lower().replace("\u2019", "'")
    words = [word for word in words_of(sentence) if word[0].isalnum()]
    if finish == "error":
        return Reason.ERROR
    if _REFUSAL.search(plain):
        return Reason.REFUSAL
    if _loops(words) or _STUTTER.search(re.sub(r"\d", "", plain)):
        return Reason.LOOP
    if finish == "length":
        return Reason.CUT_OFF
    if _NOT_APPLICABLE.search(plain):
        return Reason.NOT_APPLICABLE
    if _CHATTER.search(plain):
        return Reason.EMPTY
    # Scripts without spaces have long "words".
    if (len(words) < _FEWEST_WORDS and plain.isascii()) or not words or re.search(r"</?\w+>|\ufffd", plain):
        return Reason.EMPTY
    return Reason.CUT_OFF if _DANGLING.search(plain) else None


def misfit_of(sentence: str, aspect: Aspect, names: Collection[str]) -> Reason | None:
    """What keeps a sentence from being this aspect's caption. `names` are the stems that name the subject, if any."""
    plain = sentence.lower()
    stems = Counter(stem(part) for word in words_of(_DENIED.sub("", plain)) for part in {word, *word.split("-")})
    namings = max((stems[name] for name in names), default=None)
    if _VAGUE.search(plain) or (aspect.names and namings == 0):
        return Reason.UNNAMED
    if namings and namings >= 3:
        return Reason.LOOP
    return None if re.search(aspect.needs, plain, re.I) else Reason.OFF_TOPIC


def repeats(sentence: str, others: Iterable[str], names: Collection[str]) -> bool:
    """Whether the sentence says nothing beyond one of the others, or nearly the same. Naming the subject is no news."""
    said, *before = (_news_in(text, names) for text in (sentence, *others))
    return any(said <= other or len(said & other) >= _MOST_OVERLAP * len(said | other) for other in before)


def _news_in(sentence: str, names: Collection[str]) -> frozenset[str]:
    return content_words(sentence) - _EMPTY_WORDS - set(names)


def _loops(words: list[str]) -> bool:
    """A word three times running, two words twice running, or any three words three times."""
    triples = list(zip(words, words[1:], words[2:], strict=False))
    stutters = any(len(set(triple)) == 1 for triple in triples)
    echoes = any(words[at : at + n] == words[at + n : at + 2 * n] for n in range(2, 9) for at in range(len(words) - n))
    return stutters or echoes or max(Counter(triples).values(), default=0) >= 3
