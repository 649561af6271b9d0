"""Caption cleansing (MIRCaps, section 2.3.2): spaces, punctuation and capitals. Words are never changed."""

# ruff: noqa: RUF001, SIM905 (typographic marks are the subject here, and word lists read best as prose)

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# A terminal's colour codes too. Joiners and direction marks are not here: Persian, Indic scripts and emoji need them.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*+m|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u2060\ufeff]")
_ADDRESS = r"""(?<![\w.-])(?i:https?://|ftp://|www\.)[^\s"'“”‘’]*[^\s"'“”‘’,.;:!?)]"""
# Quotations and addresses are swapped for a stand-in while the rules run; _INVISIBLE keeps both out of the input.
_VERBATIM = re.compile(
    rf"""(?<!\w)"(?=\w)[^"]*"(?!\w)|(?<!\w)'(?=\w)[^']*'(?!\w)|“[^“”]*”|‘[^‘’]*’|(?P<address>{_ADDRESS})"""
)
# Tokenised captions have spaces inside their quotation marks. A mark after a number may mean inches or feet.
_QUOTED = re.compile(r"""(?<![^ (])(?<!\d )(?:"[^"]*+"|“[^“”]*+”|' [^']* [.!?] ')(?![^ ,.;:!?)])""")
_SPACE_BEFORE_MARK = re.compile(r" (?=[,.;:!?](?: |$))")
_MAY_HOLD_VERBATIM = re.compile(r"""["'“‘/]|[wW]\.""")
_QUOTATION, _LINK = "\x01", "\x02"
_STAND_IN = re.compile(f"[{_QUOTATION}{_LINK}]")

_ONLY_MARKS = " ,.;:!?-*•–—…"
_LEADING_MARKS = re.compile(r"(?:(?!\.\.\.|\. \. \.)[-*•–—,.;:!?]++ |[,;]++ ?)++")
_TRAILING_MARKS_REVERSED = re.compile(r"(?:[ ,;:]|[-–—]++(?= ))++")
_CRAMPED_COMMA = re.compile(r",(?:(?<=[A-Za-z]{2},)|(?<=[ ,],))(?=[A-Za-z])")
_OPENERS = "A|An|The|It|Its|There|This|These|They|He|She|His|Her|Their|Some|Several|One|Two|Three|In|On"
_CRAMPED_STOP = re.compile(rf"[.!?](?<=[a-z]{{2}}.)(?=(?:{_OPENERS}) [a-z])")
_MARK_RUN = re.compile(r"(?: [,.;:!?]|[,.;:!?] ?[,.;:!?])[ ,.;:!?]*")
_PADDED_BRACKET = re.compile(r"\( (?=\w)|(?<=\w) \)")
# A stop may end an unknown abbreviation, so only a word that usually opens a sentence gets a capital after one.
_LOWER_CASE_OPENER = re.compile(rf"(?<![^ ])([^\W\d_]{{2,}}+)([.!?]) ({_OPENERS.lower()})(?= )")
_ABBREVIATIONS = frozenset(
    "al approx apt ave blvd ca cf cm co corp dept dr eg esp est etc fig ft ie in inc incl jr kg km lb lbs ltd max mi "
    "min mm mph mr mrs ms mt no oz rd sec sq sr st viz vol vs yd yr yrs".split()
)
_CONJUNCTIONS = "And|But|Or|With|While"
_CAPITAL_CONJUNCTION = re.compile(rf", (?:{_CONJUNCTIONS})(?= [a-z])")
_LOWER_CASE_FIRST_WORD = re.compile(r"[^\W\d_]++(?:['’-][^\W\d_]++)*+(?=[ ,;:!?]|\. |\.?$)")
_CLOSED = tuple(".!?…。！？।؟۔")
_CLOSING_BRACKETS = "\"'”’)]»"

# A word joined to a digit, a stop or a slash is part of a code or a file name: A340-200, F-16, U.S., DC-10.
_PLAIN_WORD = re.compile(r"(?<![^ (])[^\W\d_]++(?:['’-][^\W\d_]++)*+(?=[,.;:!?)]*+(?: |$))")
_WORD_PART = re.compile(r"[^-]+")
_VOWEL = re.compile("[AEIOUYÀ-ÖØ-Ý]")
_US_SERVICE = re.compile(r"(?:(?<=U\.S\. )|(?<=\bUS ))(?:navy|army|air force|coast guard|marine corps)\b")
_ACRONYMS = frozenset(
    "ANA ATM ATR ATV CEO DIY EU EVA FAA FBI GPS HMS HOV I ID II III IV IBM LED MBA NASA NATO NBA NOAA NYC NYPD OK "
    "PPE RAF SAS SUV TWA UAE UAV UFO UK UN UPS US USA USAF USB USCG USPS USS UTV VIP".split()
)
_LAST_LATIN = "\u024f"


def cleanse(text: str) -> str:
    """Return `text` as a sentence with single spaces, a capital and closing punctuation; "" if it has no content.

    Codes, numbers, abbreviations, ellipses, addresses and quotations are kept as written. A lone token such as
    `0034309` or `NA` is no sentence and is left alone, and text in another script gets no capital and no full stop.
    Cleansing twice changes nothing more.

    >>> cleanse(" an  A340-200 , parked")
    'An A340-200, parked.'
    """
    text = " ".join(_INVISIBLE.sub("", text).split())
    if not text.strip(_ONLY_MARKS):
        return ""
    if " " not in text:
        return text

    if may_quote := _MAY_HOLD_VERBATIM.search(text):
        text = _QUOTED.sub(_without_padding, text)
    verbatim: list[str] = []

    def set_aside(match: re.Match[str]) -> str:
        verbatim.append(match[0])
        return _LINK if match["address"] else _QUOTATION

    prose = _tidy_punctuation(_VERBATIM.sub(set_aside, text) if may_quote else text)
    kept = "".join(verbatim)
    if (" " in prose or " " in kept) and _is_latin(prose.strip(_QUOTATION) or kept):
        prose = _fix_capitals(prose)
        if (prose + kept).isupper():
            prose = _sentence_case(prose)
        ending = verbatim[-1] if prose.rstrip(_CLOSING_BRACKETS).endswith(_QUOTATION) else prose
        # A stop straight after an address would be copied along with it.
        if not is_closed(ending) and not prose.endswith(_LINK):
            prose += "."
    if not verbatim:
        return prose
    originals = iter(verbatim)
    return _STAND_IN.sub(lambda _: next(originals), prose)


def is_closed(text: str) -> bool:
    """Whether `text` ends a sentence, perhaps inside a quotation or a bracket."""
    return text.rstrip(_CLOSING_BRACKETS).endswith(_CLOSED)


def _without_padding(match: re.Match[str]) -> str:
    opening, inside, closing = match[0][0], match[0][1:-1], match[0][-1]
    if inside == inside.strip() or not inside.strip()[:1].isalnum():
        return match[0]
    return opening + _SPACE_BEFORE_MARK.sub("", inside.strip()) + closing


def _tidy_punctuation(text: str) -> str:
    if leading := _LEADING_MARKS.match(text):
        text = text[leading.end() :]
    if trailing := _TRAILING_MARKS_REVERSED.match(text[::-1]):
        text = text[: -trailing.end()]
    if "," in text:
        text = _CRAMPED_COMMA.sub(", ", text)
    text = _MARK_RUN.sub(_one_mark, text)
    return _PADDED_BRACKET.sub(lambda match: match[0].strip(), text) if "(" in text else text


def _one_mark(match: re.Match[str]) -> str:
    """Reduce a run of spaces and marks to the mark that was meant."""
    run, text = match[0], match.string
    space = " " if run[-1] == " " else ""
    starts_next_word = not space and match.end() < len(text)  # .5 m, .NET, :)
    between_numbers = text[match.start() - 1].isdigit() and text[match.end() : match.end() + 1].isdigit()
    if starts_next_word or between_numbers or "..." in run or ". . ." in run:
        return run
    marks = "".join(dict.fromkeys(run.replace(" ", "")))
    if len(marks) == 2 and run[0] == "." and (space or marks[1] in "?!"):  # etc., U.S.?
        return marks + space
    return ("".join(mark for mark in marks if mark in "?!") or ("." if "." in marks else marks[0])) + space


def _is_latin(text: str) -> bool:
    """Whether the sentence itself is in Latin script, though it may cite a word in another."""
    if text.isascii():
        return True
    letters = [letter for letter in text if letter.isalpha()]
    return 4 * sum(letter > _LAST_LATIN and not "\u1e00" <= letter <= "\u1eff" for letter in letters) <= len(letters)


def _sentence_case(text: str) -> str:
    """Lower an all-capitals sentence, apart from its codes and acronyms."""
    # A single word among codes is likely a name: KLM BOEING 747.
    if sum(_calm(word) != word for word in _PLAIN_WORD.findall(text)) < 2:
        return text
    text = _PLAIN_WORD.sub(lambda word: _WORD_PART.sub(lambda part: _calm(part[0]), word[0]), text)
    return _fix_capitals(_US_SERVICE.sub(lambda name: name[0].title(), text))


def _fix_capitals(text: str) -> str:
    if "." in text[:-1] or "!" in text or "?" in text:
        text = _LOWER_CASE_OPENER.sub(_open_sentence, _CRAMPED_STOP.sub(r"\g<0> ", text))
    if "," in text:
        text = _CAPITAL_CONJUNCTION.sub(lambda match: match[0].lower(), text)
    first = _LOWER_CASE_FIRST_WORD.match(text)
    if first and first[0].islower() and text[0] <= _LAST_LATIN and text[0] != "ß":
        return text[0].title() + text[1:]
    return text


def _calm(word: str) -> str:
    """Lower-case a word of an all-capitals sentence, unless it is an acronym."""
    stem, apostrophe, ending = word.partition("'")
    if stem in _ACRONYMS or not _VOWEL.search(stem):
        return stem + apostrophe + ending.lower()
    return word.lower()


def _open_sentence(match: re.Match[str]) -> str:
    last_word, mark, opener = match.groups()
    if mark == "." and last_word.lower() in _ABBREVIATIONS:
        return match[0]
    return f"{last_word}{mark} {opener.capitalize()}"


# RE2 pattern for every caption to which `cleanse` might do more than add a first capital and a last stop. Each rule
# above needs a line here; matching too much only costs time. Sparing the others Python makes cleansing ten times as
# fast, without which it would take longer than reading and joining the captions.
_NEEDS_RULES = "|".join(
    [
        r"[^ -~À-ÖØ-öø-ÿ‘’“”–—°]",
        r"^[^A-Za-z]|^[a-z]+[^a-z ,]|^[a-z]+,[^ ]|^.[^a-z]*$|^[^ ]*$",
        r"""[^A-Za-z0-9.!?"')]$|[^A-Za-z0-9]["')]$""",
        r"  | [,.;:!?)]|\( |[,.;:!?][,.;:!?]|,[A-Za-z]",
        rf"[.!?](?:{_OPENERS}) |[.!?] (?:{_OPENERS.lower()}) |, (?:{_CONJUNCTIONS}) ",
        r"""[ (]["'“] | ["'”](?:[ ,.;:!?)]|$)""",
        r"://|(?i:www)\.",
    ]
)
_BATCH_ROWS = 1 << 16


def cleanse_all(texts: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Apply `cleanse` to a column of captions, in order; nulls stay null.

    Captions that lack only trimming, a capital or a full stop never become Python strings.
    """
    chunks = texts.chunks if isinstance(texts, pa.ChunkedArray) else [texts]
    batches = (chunk.slice(start, _BATCH_ROWS) for chunk in chunks for start in range(0, len(chunk), _BATCH_ROWS))
    return pa.chunked_array([_cleanse_batch(batch.cast(pa.string())) for batch in batches], pa.string())


def _cleanse_batch(texts: pa.Array) -> pa.Array:
    trimmed = pc.ascii_trim_whitespace(texts)
    needs_rules = pc.match_substring_regex(trimmed, _NEEDS_RULES).fill_null(False)
    closed = pc.or_(pc.ends_with(trimmed, "."), pc.or_(pc.ends_with(trimmed, "!"), pc.ends_with(trimmed, "?")))
    sentences = pc.binary_join_element_wise(trimmed, pc.if_else(closed, "", "."), "")
    _capitalise_in_place(sentences)
    if not needs_rules.true_count:
        return sentences
    dirty = texts.filter(needs_rules).dictionary_encode()
    cleansed = pa.array([cleanse(text) for text in dirty.dictionary.to_pylist()], pa.string())
    return pc.replace_with_mask(sentences, needs_rules, cleansed.take(dirty.indices))


def _capitalise_in_place(sentences: pa.Array) -> None:
    """Raise each first letter in a newly made array; Arrow's own kernel would also lower all the others."""
    _, offset_buffer, byte_buffer = sentences.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(sentences) + 1)
    text = np.frombuffer(byte_buffer, np.uint8)
    starts = offsets[:-1][offsets[:-1] < offsets[1:]]
    first = text[starts]
    text[starts[(first >= ord("a")) & (first <= ord("z"))]] -= ord("a") - ord("A")
