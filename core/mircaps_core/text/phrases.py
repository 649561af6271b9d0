"""Find the English noun phrases that name given categories, without a parser. A doubtful phrase is not found."""

# ruff: noqa: SIM905 (word lists read best as prose)

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from mircaps_core.text.nouns import NUMBERS, noun_for, plural_of

_PEOPLE = (
    "man woman boy girl child kid baby toddler lady guy gentleman male female adult teenager teen youngster worker "
    "pedestrian player rider cyclist bicyclist biker motorcyclist skier snowboarder surfer skateboarder skater driver "
    "passenger astronaut soldier officer policeman firefighter fireman chef batter catcher pitcher umpire athlete "
    "student tourist shopper spectator visitor jockey bride groom mother father businessman hiker"
)
# Before the bar, names that fit every member of the category; after it, those that fit some.
_NAMES = {
    "person": f"individual human | {_PEOPLE}",
    "aircraft": "airplane aeroplane plane air_plane | jet airliner jetliner helicopter biplane glider seaplane",
    "watercraft": "boat ship vessel | warship ferry yacht sailboat tanker canoe kayak speedboat tugboat barge "
    "destroyer frigate submarine aircraft_carrier",
    "vehicle": "| car bus truck lorry van tractor pickup suv sedan",
    "car": "automobile vehicle | sedan hatchback taxi cab suv van minivan jeep",
    "truck": "lorry vehicle | pickup van firetruck fire_engine",
    "bus": "vehicle | minibus",
    "bicycle": "bike |",
    "motorcycle": "bike motorbike motor_bike motor_cycle | scooter moped dirt_bike",
    "train": "| locomotive tram",
    "helmet": "hardhat hard_hat |",
    "fire": "flame blaze | wildfire bonfire campfire",
    "bird": "| albatross auklet blackbird bobolink bunting canary cardinal catbird chicken cockatoo cormorant cowbird "
    "crow cuckoo duck eagle egret falcon finch flamingo flycatcher frigatebird fulmar gadwall goldfinch goose grackle "
    "grebe grosbeak guillemot gull hawk hen heron hummingbird jaeger jay junco kingbird kingfisher kittiwake lark loon "
    "lorikeet macaw mallard meadowlark merganser mockingbird nighthawk nuthatch oriole ostrich ovenbird owl parakeet "
    "parrot peacock pelican penguin pewee pigeon pipit puffin raven redstart roadrunner robin rooster seabird seagull "
    "shrike songbird sparrow starling stork swallow swan tanager tern thrasher towhee vireo vulture warbler "
    "waterthrush waxwing woodpecker wren yellowthroat",
    "cat": "kitty | kitten",
    "dog": "| puppy",
    "horse": "| pony foal",
    "cow": "| bull calf",
    "sheep": "| lamb ram",
    "teddy bear": "stuffed_bear stuffed_animal teddy |",
    "couch": "sofa |",
    "chair": "| armchair",
    "dining table": "table |",
    "potted plant": "houseplant |",
    "tv": "television | monitor",
    "laptop": "laptop_computer |",
    "cell phone": "phone cellphone smartphone |",
    "remote": "remote_control controller |",
    "refrigerator": "fridge |",
    "oven": "stove |",
    "microwave": "microwave_oven |",
    "toilet": "toilet_bowl |",
    "cup": "| mug glass",
    "wine glass": "glass wineglass |",
    "donut": "doughnut |",
    "hot dog": "hotdog |",
    "sandwich": "| burger hamburger",
    "handbag": "purse |",
    "tie": "necktie |",
    "sports ball": "ball |",
    "baseball bat": "bat |",
    "baseball glove": "glove mitt |",
    "tennis racket": "racket racquet |",
    "skateboard": "skate_board |",
    "snowboard": "snow_board |",
    "surfboard": "surf_board |",
    "fire hydrant": "hydrant |",
    "traffic light": "stoplight stop_light traffic_signal |",
}
# Their last word is a name, but of something else.
_OTHER_THINGS = (
    "hot_dog corn_dog teddy_bear stuffed_bear toilet_bowl microwave_oven toaster_oven train_car cable_car street_car "
    "rail_car water_pitcher stained_glass shower_head"
)
PEOPLE = frozenset(["person", *_PEOPLE.split()])
COLOURS = frozenset(
    "beige black blue brown cream gold golden gray green grey maroon navy orange pink purple red silver tan teal "
    "white yellow".split()
)
ADJECTIVES = COLOURS | frozenset(
    "bright colorful colourful dark light pale big compact enormous giant huge large little long low medium-sized "
    "narrow round short slender slim small tall thick thin tiny wide adult elderly modern new old older vintage young "
    "blurred blurry clean damaged dense dirty distant empty faint fluffy glossy heavy moving parked rusty shiny sleek "
    "smiling stationary striped colored coloured cardboard ceramic glass leather metal plastic steel wooden cargo "
    "city commercial delivery double-decker military passenger pickup protective reflective safety school sports "
    "fine high-visibility very different cute pretty".split()
)
LINKS = frozenset(
    "about above across after against along alongside amid among around as at atop before behind below beneath beside "
    "between by down during for from full held in inside into like made near next of off on onto out outside over past "
    "seen that through to toward towards under underneath up which while who whose with within without worn".split()
)
AUXILIARIES = frozenset("is has was appears seems looks wears can are were have had will".split())
VERBS = AUXILIARIES | frozenset(
    "carries covers crosses drifts drives faces fills flies floats hangs holds leans lies moves perches plays rests "
    "rides rises runs sails sits smiles stands takes travels turns waits walks burns billows skis surfs eats shows "
    "sit stand walk ride play hold wear eat carry take fly rise burn sat stood rode set put lay".split()
)
_COUNTS = {"a": 1, "an": 1, "one": 1, "another": 1, "both": 2} | {word: at for at, word in enumerate(NUMBERS, 2)}
_DETERMINERS = frozenset(
    [*_COUNTS, *"the this these those his her its their some several many multiple numerous few no each every".split()]
)
# How many "a ... of" are; 0 for an open number.
_UNITS = (
    dict.fromkeys("group herd flock bunch crowd number lot row line fleet".split(), 0)
    | dict.fromkeys("piece slice patch plume column cloud".split(), 1)
    | dict.fromkeys(["couple", "pair"], 2)
)
_CONJUNCTIONS = frozenset("and or but where when there all together alone nearby outdoors asleep ready not".split())
_NOT_MODIFIERS = LINKS | VERBS | _CONJUNCTIONS | frozenset("it he she they them him".split())
_AFTER_A_NAME = _NOT_MODIFIERS | _DETERMINERS | {"right", "close", "high", "cross", "just"}
# After a name these look like verbs, but make it part of a longer one.
_COMPOUND_ENDS = frozenset(
    "building crossing parking landing loading dining living racing clothing painting drawing topping shaped themed "
    "sized colored coloured drawn speed tracks racks lanes lights wheels seats doors windows wings slices toys parts "
    "signs boxes trucks engines".split()
)
_MARKS = ".,;:!?"
_MOST_MODIFIERS = 6
_AIRCRAFT_MODEL = re.compile(r"(An?|The) ((?:[a-z-]+ ){0,4}?)([A-Z][\w/-]*(?: [A-Z\d][\w/-]*){0,3})(?=[.,]| (\w+))")


class Phrase(NamedTuple):
    """`text[start:end]` is `determiner` (lower case, maybe "a group of"), `modifiers` (ending in a space) and `name`.

    `number` is 0 for an open one, as in "some cars" and "smoke". `general` says that the name fits every member of
    the `categories`, as "people" does and "women" does not.
    """

    start: int
    end: int
    determiner: str
    modifiers: str
    name: str
    categories: tuple[str, ...]
    number: int
    plural: bool
    general: bool


class _Spelling(NamedTuple):
    before: str  # its words but the last, each with its space
    categories: tuple[str, ...]
    singular: bool
    plural: bool
    general: bool
    uncounted: bool  # even one box may be called so without an article: smoke, flames, skis


def is_person(category: str) -> bool:
    """Also for classes such as `cyclist` and `person without vest`."""
    return category.partition(" ")[0] in PEOPLE and (" " not in category or " with" in category)


@lru_cache(maxsize=4096)
def _names_of(category: str) -> dict[str, tuple[bool, bool, bool, bool]]:
    """Each spelling, with the last four fields of its `_Spelling`."""
    own = " ".join(category.lower().replace("_", " ").split())
    general, _, narrow = (f"person {_NAMES['person']}" if is_person(own) else _NAMES.get(own, "|")).partition("|")
    names = {}
    for name in (own, *(word.replace("_", " ") for word in (general + narrow).split())):
        fits_all, noun = name == own or name.replace(" ", "_") in general.split(), noun_for(name)
        if noun.unit == "pair of ":
            names[name] = False, True, fits_all, True
        elif not noun.is_label:
            plural = plural_of(name)
            names[plural] = False, True, fits_all, name == "flame"
            names[name] = True, plural == name, fits_all, bool(noun.unit) or name == "fire"
    if own != "glasses":
        names.pop("glasses", None)
    return names | ({"cattle": (False, True, True, False)} if own == "cow" else {})


@lru_cache(maxsize=512)
def _names_by_last_word(categories: frozenset[str]) -> dict[str, list[_Spelling]]:
    """The longest first, and under each mark that may follow the word."""
    others = [name.replace("_", " ") for name in _OTHER_THINGS.split()]
    names = {name: _Spelling(_before(name), (), True, True, True, False) for o in others for name in (o, plural_of(o))}
    for category in sorted(categories):
        for name, grammar in _names_of(category).items():
            earlier = names[name].categories if name in names else ()
            names[name] = _Spelling(_before(name), (*earlier, category), *grammar)
    table: dict[str, list[_Spelling]] = {}
    for name in sorted(names, key=len, reverse=True):
        for mark in ("", *_MARKS):
            table.setdefault(name.rpartition(" ")[2] + mark, []).append(names[name])
    return table


def _before(name: str) -> str:
    return name[: name.rfind(" ") + 1]


def phrases_in(text: str, categories: frozenset[str]) -> Iterator[Phrase]:
    """In reading order, from cleansed text. "A bus stop" and "a hot dog" name no bus and no dog.

    >>> [(p.determiner, p.modifiers, p.name) for p in phrases_in("Two red buses pass a bus stop.", frozenset(["bus"]))]
    [('two', 'red ', 'buses')]
    """
    table, lowered = _names_by_last_word(categories), text.lower()
    if len(lowered) != len(text):
        return
    words, free, at = lowered.split(" "), 0, -1
    for word in filter(table.__contains__, words):
        at = words.index(word, at + 1)
        for name in table[word]:
            if not name.before or " ".join(["", *words[:at], ""]).endswith(f" {name.before}"):
                seen = text[: len(" ".join(words[: at + 2]))]
                if name.categories and (phrase := _phrase(seen, free, at, name)):
                    free = at + 1
                    yield phrase
                break
    if not free and "aircraft" in categories and (model := _AIRCRAFT_MODEL.match(text)):
        # "A white Boeing 737-800" is named by its model alone.
        article, modifiers, title, following = model.groups()
        if ADJECTIVES.issuperset(set(modifiers.split()) - {"and"}) and (not following or _ends_a_name(following)):
            yield Phrase(0, model.end(3), article.lower(), modifiers, title, ("aircraft",), 1, False, False)


@lru_cache(maxsize=1 << 14)  # most captions begin like many others
def _phrase(text: str, free: int, last: int, name: _Spelling) -> Phrase | None:
    """The phrase whose name ends with word `last`. It may not begin before word `free`."""
    words, head = text.lower().split(" "), last - name.before.count(" ")
    end = len(" ".join(words[: last + 1]).rstrip(_MARKS))
    first = _first_modifier(words, free, head)
    before = words[first - 1] if first > free else ""
    opens, count = first, 0
    if before in _DETERMINERS or (before.isdecimal() and len(before) < 4):
        count = int(before) if before.isdecimal() else _COUNTS.get(before, 0)
        opens -= 1 + (first > free + 1 and words[first - 2] in ("a", "the", "these") and before not in ("a", "an"))
        if count == 1 and not name.singular:
            return None
    elif before == "of" and first > free + 1 and words[first - 2] in _UNITS:
        count = 1 if name.uncounted and words[first - 2] == "pair" else _UNITS[words[first - 2]]
        opens = _first_modifier(words, free, first - 2)
        opens -= opens > free and words[opens - 1] in _DETERMINERS
    elif first and not _may_precede(words[first - 1]):
        return None
    following = words[last + 1].rstrip(_MARKS) if last + 1 < len(words) and words[last][-1] not in _MARKS else ""
    plural = name.plural
    if plural and name.singular:  # sheep, aircraft
        is_definite = before in ("the", "this", "his", "her", "its", "their")
        plural = following in ("are", "were", "have") or not (count == 1 or is_definite or following in AUXILIARIES)
    if following and not _ends_a_name(following):
        is_verb = following[-1] == "s" and following[-2:] not in ("ss", "us") and following not in _COMPOUND_ENDS
        if not ((plural and not name.singular) or (is_verb and (count == 1 or not opens))):
            return None
    if words[last].rstrip(_MARKS) in ADJECTIVES and (opens == first or following in ("and", "or")):
        return None  # "is orange", "an orange and white cat"
    if words[last] in VERBS and first < head and words[head - 1] not in ADJECTIVES:
        return None  # "the man skis"
    name_start = end - len(" ".join(words[head : last + 1]).rstrip(_MARKS))
    middle = name_start - sum(map(len, words[first:head])) - (head - first)
    determiner = " ".join(words[opens:first])
    if not plural and not name.uncounted:
        if count > 1:
            return None
        count = 1
    start = middle - len(determiner) - bool(determiner)
    said = text[middle:name_start], text[name_start:end]
    return Phrase(start, end, determiner, *said, name.categories, count, plural, name.general)


def _first_modifier(words: Sequence[str], free: int, head: int) -> int:
    """Any words may stand between a determiner and its noun. Without one, only known adjectives count."""
    at = known = head
    while at > free and head - at < _MOST_MODIFIERS:
        word, earlier = words[at - 1], words[at - 2] if at > 1 else ""
        if word in _DETERMINERS or word.isdecimal():
            return at
        if (word.rstrip(",") in ADJECTIVES and (word[-1] != "," or at < head)) or (
            word == "and" and earlier.rstrip(",") in ADJECTIVES and at < head
        ):
            known -= known == at
        elif (
            word in _NOT_MODIFIERS
            or not word[-1:].isalnum()
            or word.endswith("'s")
            or (word.endswith(("ing", "ed", "s")) and earlier not in _DETERMINERS and earlier not in ADJECTIVES)
        ):
            break
        at -= 1
    return at if at == 0 and head - at < 3 else known


def _may_precede(word: str) -> bool:
    """Whether a phrase without a determiner can begin after it."""
    return word in _NOT_MODIFIERS or word.endswith(("ing", "ed", "s", *_MARKS))


def _ends_a_name(word: str) -> bool:
    return word in _AFTER_A_NAME or (
        len(word) > 4 and word.endswith(("ing", "ed", "ly")) and word not in _COMPOUND_ENDS
    )
