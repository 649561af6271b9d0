"""The things that an English sentence says are there, found without a parser or a list of objects.

Closed word classes and verb endings cut the sentence into noun phrases, so a thing that no list knows is still found.
"""

# ruff: noqa: SIM905 (word lists read best as prose)

import re
from collections.abc import Iterator

from mircaps_core.text.nouns import noun_for

_DETERMINERS = frozenset(
    "a an the this that these those its his her their some several many few multiple various numerous another other "
    "each every both all any one two three four five six seven eight nine ten".split()
)
_COPULAS = frozenset(
    "is are was were be been being appears appear seems seem looks look remains remain becomes become".split()
)
_NEGATIONS = frozenset("no not without never nor neither".split())
_JOINS = frozenset([",", "and", "or"])
_LINKS = frozenset(
    "about above across against along alongside amid among around as at atop before behind below beneath beside "
    "between beyond by despite down during for from in inside into like near next of off on onto out outside over "
    "past than through throughout to toward towards under underneath up upon via with within "
    "but while whereas because if so when where which who whose what there here it they he she we you i them him "
    "itself himself herself themselves something someone anything nothing everything others "
    "has have had can could may might will would should do does did also very quite rather too much more most less "
    "almost just still well away back together ahead forward nearby outdoors indoors overhead upright alone "
    "somewhere".split()
)
_VERBS = frozenset(
    "sit stand sat stood see seen shown made worn held set taken take make wear hold lie eat carry include contain "
    "sits stands lies rests walks runs rides holds wears carries takes fills covers shows features includes contains "
    "flies floats hangs leans moves plays rises sails smiles travels waits burns eats drives occupies depicts "
    "says reads faces shines grows flows plus".split()
)
_COLOURS = frozenset(
    "beige black blond blonde blue bronze brown burgundy cream crimson gold golden gray green grey ivory khaki maroon "
    "navy olive orange pink purple red silver tan teal turquoise violet white yellow".split()
)
_ADJECTIVES = _COLOURS | frozenset(
    "big large larger largest small smaller tiny huge little long short tall wide narrow thin thick round square flat "
    "high low medium medium-sized rectangular circular young old new modern vintage dark light bright pale colorful "
    "colourful clear cloudy sunny snowy grassy sandy rocky foggy rainy blurry clean dirty wet dry empty full open "
    "busy calm quiet cozy warm cold good fresh ripe happy sad visible present likely possible same different similar "
    "main natural urban rural indoor outdoor distant close shiny smooth plain lush beautiful".split()
)
_NOUNS_LIKE_VERBS = frozenset(
    "building ceiling painting railing clothing awning icing frosting topping bedding siding writing lettering "
    "earring string swing spring parking living dining cutting landing speed seaweed".split()
)
# Nobody could point at these, so "Is there a ...?" has no answer.
_NOT_THINGS = frozenset(
    "image picture photo photograph frame scene view shot close-up camera background foreground backdrop setting "
    "surroundings environment atmosphere area space place location spot distance side left right top bottom middle "
    "center centre front rear edge corner end part portion half third quarter fifth tenth rest size shape height "
    "length width color colour tone shade pattern design style appearance condition state position posture pose "
    "motion expression detail feature focus subject object item thing element kind type variety number lot group "
    "bunch pair couple piece slice row line pile stack collection mix day daytime night time air mid-air way "
    "direction use order weather lighting interest scheme combination accent "
    "word letter name text writing date sun "
    "angle footage video recording feed screenshot timestamp overlay watermark cctv surveillance security".split()
)
_PARTS = frozenset(
    "head hair beard mustache face eye nose mouth ear lip tooth teeth tongue smile neck shoulder arm hand finger wrist "
    "leg knee foot feet body skin fur coat feather tail paw beak wing clothes clothing outfit costume uniform suit "
    "shirt t-shirt sweatshirt jersey blouse sweater hoodie jacket dress skirt apron pants trousers jeans shorts "
    "sleeve collar shoe boot sock sneaker glove scarf".split()
)
_CLAUSE_START = re.compile(
    r",? (?:and|with|while|near|next to|in front of|behind|beside|surrounded by|which|against|as well as"
    r"|that is) |, | that (?=says|reads|are )"
    r"|(?<!looking)(?<!staring)(?<!pointing)(?<!ed) (?:on|in|at|inside|under|down|along|through|across) "
    r"| (?P<verb>is|are)(?= )"
)
_COLOUR = f"(?:{'|'.join(sorted(_COLOURS))})\\b"
_COLOUR_LIST = re.compile(
    rf"(The .+? (?:is|are)) (?:primarily |in |a mix of )?({_COLOUR}(?:(?:,? and|,) {_COLOUR})+)(?: in colou?r)?\."
)
_ONE_COLOUR = re.compile(rf"The .+? (?:is|are) (?:wearing (?:an? )?{_COLOUR}(?: [\w-]+)?|{_COLOUR}(?: in colou?r)?)\.")
_PLURALS = frozenset("people men women children cattle skis taxis feet teeth geese mice".split())
_WORD = re.compile(r"[^\W_]+(?:[-'\u2019][^\W_]+)*|[,;:()]")
_QUOTATION = re.compile(r'"[^"]*"|\u201c[^\u201d]*\u201d')


def words_of(text: str) -> list[str]:
    """In lower case, with the marks that part clauses, and without quotations."""
    return _WORD.findall(_QUOTATION.sub(" ; ", text.lower()))


def content_words(text: str) -> frozenset[str]:
    """The stems of the words that tell something."""
    words = (word for word in words_of(text) if word in _VERBS or (word[0].isalnum() and not _is_function_word(word)))
    return frozenset(map(stem, words))


def stem(word: str) -> str:
    """The same for a word's common forms, such as ride, rides and riding. It need not be a word."""
    word = re.sub(r"['\u2019]s$", "", word)
    return re.sub(r"(.)\1$", r"\1", re.sub(r"(?<=..)(?:ies|y|es|e|s|(?<=...)ing|(?<=...)ed)$", "", word))


def is_plural(name: str) -> bool:
    last = name.rpartition(" ")[2].lower()
    return last in _PLURALS or (last.endswith("s") and not last.endswith(("ss", "us", "is", "'s")))


def with_article(name: str) -> str:
    """As in "There is ...": "a bus", "an apple", "smoke", "skis"."""
    noun = noun_for(name.lower())
    if is_plural(name) or noun.unit in ("patch of ", "piece of "):
        return name
    if noun.unit or name[:2].isupper():
        # Codes such as F-16 are spoken letter by letter.
        return f"{'an' if re.match('[aeiouAEIO]|[FHLMNRSX][^a-z]', name) else 'a'} {name}"
    return f"{noun.indefinite.partition(' ')[0]} {name}"


def things_in(sentence: str) -> list[str]:
    """In reading order, each once and without its adjectives. What the sentence denies is left out.

    >>> things_in("A red fire truck is parked near trees, with no driver.")
    ['fire truck', 'trees']
    """
    things = []
    for words in _noun_phrases(words_of(sentence)):
        # "A beach scene" names a beach. "An orange" and "a street light" end in what is otherwise an adjective.
        if words != ["orange"] and (words[-1] != "light" or len(words) < 2 or _is_adjective(words[-2])):
            while words and (_is_adjective(words[-1]) or stem(words[-1]) in _NOT_THING_STEMS):
                words.pop()
        if words:
            last_adjective = max((at for at, word in enumerate(words[:-1]) if _is_adjective(word)), default=-1)
            things.append(" ".join(words[last_adjective + 1 :]))
    return list(dict.fromkeys(things))


def is_only_a_colour(sentence: str) -> bool:
    return _ONE_COLOUR.fullmatch(sentence) is not None


def by_colour(sentence: str) -> list[str]:
    """A sentence for each colour of one that only lists several.

    >>> by_colour("The bus is red and white in color.")
    ['The bus is red.', 'The bus is white.']
    """
    listed = _COLOUR_LIST.fullmatch(sentence)
    return [f"{listed[1]} {colour}." for colour in dict.fromkeys(re.findall(_COLOUR, listed[2]))] if listed else []


def is_part(thing: str) -> bool:
    """Whether this is clothing or a part of a body."""
    return stem(thing.rpartition(" ")[2]) in _PART_STEMS


def without_clause_about(sentence: str, thing: str) -> str | None:
    """The sentence up to the clause that first names the thing, or None if nothing whole comes before that.

    `thing` may also be one of `by_colour`, and only that colour goes.

    >>> without_clause_about("A cat is eating from a bowl, next to a red parrot.", "parrot")
    'A cat is eating from a bowl.'
    """
    if thing in (colours := by_colour(sentence)):
        *firsts, last = [each.split()[-1] for each in colours if each != thing] or [""]
        listed = ", ".join(first[:-1] for first in firsts) + " and " * bool(firsts) + last
        return f"{thing.rpartition(' ')[0]} {listed}" if last else None
    named = re.search(rf"\b{re.escape(thing)}\b", sentence, re.IGNORECASE)
    for cut in reversed([cut for cut in _CLAUSE_START.finditer(sentence) if named and cut.end() <= named.start()]):
        kept = sentence[: cut.start()].rstrip(",")
        words = words_of(kept)
        # "A car with a red roof" stands without its verb.
        if cut["verb"] and not re.match(r"An? .+ with ", kept):
            continue
        # A cut after "a red" would fall inside a noun phrase, and one after "A cat, a dog" inside a list.
        opening = words[:1] in (["around"], ["behind"]) and "," not in kept
        if words and not (opening or _is_function_word(words[-1]) or _is_adjective(words[-1]) or kept.count('"') % 2):
            return re.sub(r", (?=(?:an? )?[\w-]+(?: [\w-]+)?$)", " and ", kept) + "."
    return None


def _noun_phrases(words: list[str]) -> Iterator[list[str]]:
    phrase: list[str] = []
    # After "is", bare words say what a thing is like; after "no", what is absent.
    determined = describing = denied = False
    for before, word, following in zip([";", *words], [*words, ";"], [*words, ";", ";"][1:], strict=True):
        only_adjectives = all(map(_is_adjective, phrase))
        owner = word.endswith(("'s", "\u2019s"))
        modifies = _is_adjective(phrase[-1]) if phrase else determined
        in_list = word in _JOINS and bool(phrase) and only_adjectives and _is_adjective(following)
        plain = word[0].isalnum() and not _is_function_word(word) and not _is_verb(word, following, modifies=modifies)
        if in_list or plain:
            phrase.append(word[:-2] if owner else word)
            if not owner:
                continue
        if phrase and not denied and (determined or not (describing or all(map(_is_adjective, phrase)))):
            yield phrase
        if word in _COPULAS:
            describing = before != "there"
        elif word not in _JOINS and not word.endswith("ly") and word not in ("very", "quite", "to", "well"):
            describing = False
        denied = word in _NEGATIONS or (denied and (word == "or" or not phrase))
        phrase, determined = [], word in _DETERMINERS or owner


def _is_function_word(word: str) -> bool:
    is_adverb = word.endswith("ly") and len(word) > 5 and not word.endswith(("fly", "mily", "elly", "olly"))
    return word in _FUNCTION_WORDS or is_adverb


def _is_adjective(word: str) -> bool:
    return word in _ADJECTIVES or word in _JOINS or word.isdigit() or (_is_participle(word) and word.endswith("ed"))


def _is_participle(word: str) -> bool:
    return len(word) > 4 and word.endswith(("ing", "ed")) and word not in _NOUNS_LIKE_VERBS


def _is_verb(word: str, following: str, *, modifies: bool) -> bool:
    """`modifies` says that the word stands where an adjective could, as in "a parked car"."""
    if _is_participle(word):
        return not modifies
    return word.endswith("s") and following in ("a", "an", "the", "its", "his", "her", "their")


_FUNCTION_WORDS = _DETERMINERS | _COPULAS | _NEGATIONS | _JOINS | _LINKS | _VERBS
_NOT_THING_STEMS = frozenset(map(stem, _NOT_THINGS))
_PART_STEMS = frozenset(map(stem, _PARTS))
