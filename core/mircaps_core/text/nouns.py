"""English noun phrases for category names: articles, plurals and counts."""

# ruff: noqa: SIM905 (word lists read best as prose)

import re
from functools import lru_cache
from typing import NamedTuple

IRREGULAR_PLURALS = {
    "person": "people", "man": "men", "woman": "women", "child": "children", "foot": "feet", "tooth": "teeth",
    "goose": "geese", "mouse": "mice", "ox": "oxen", "knife": "knives", "leaf": "leaves", "loaf": "loaves",
    "calf": "calves", "wolf": "wolves", "scarf": "scarves", "hoof": "hooves", "cactus": "cacti", "fungus": "fungi",
    "potato": "potatoes", "tomato": "tomatoes", "mango": "mangoes", "mosquito": "mosquitoes", "volcano": "volcanoes",
    "buffalo": "buffaloes", "stomach": "stomachs", "monarch": "monarchs", "larva": "larvae", "axis": "axes",
}  # fmt: skip
_UNCHANGED_ENDINGS = ("craft", "sheep", "deer", "fish", "bison", "moose", "salmon", "trout", "shrimp", "chassis")
_REGULAR_MAN = frozenset(["human", "ottoman", "caiman", "german", "shaman", "doberman", "talisman", "walkman"])
_SINGULAR_IN_S = frozenset(["lens", "canvas", "atlas", "thermos", "rhinoceros"])
_PAIRS = frozenset(
    "binoculars boots earphones eyeglasses glasses gloves goggles headphones jeans pants pliers scissors shoes shorts "
    "skis sneakers socks sunglasses tongs trousers tweezers".split()
)
_PATCHES = frozenset(
    "corrosion dirt dust fog foliage grass gravel haze ice mist moss mud rust sand sky smoke snow steam "
    "vegetation water".split()
)
_PIECES = frozenset(
    "asparagus baggage bread broccoli cardboard clothing cutlery debris equipment food footwear fruit furniture "
    "garbage gear glass jewellery jewelry lettuce litter luggage machinery meat metal plastic ppe rubbish trash "
    "waste wood".split()
)
_INITIALISMS = frozenset(["atm", "atv", "lcd", "led", "ppe", "rv", "suv", "tv", "uav", "ufo", "usb"])
_ENGLISH_LOOKING = re.compile(r"[a-z]+(?:[ '-][a-z]+)*")
# Names such as "no helmet", "damaged" and "other" cannot follow an article.
_NOT_A_NOUN = re.compile(
    r"^(?:no|non|not|with|without|an?|the)[ -]|^(?:.|other|none|unknown|misc|people|men|women|children|cattle)$"
    r"|^[a-z]{3,}[^e]ed$"
)
_VOWEL_SOUND = re.compile(r"(?!uni[cfostv]|u[bkrst][aeiou]|eu|ewe|one\b|u-)[aeiouAEFHILMNORX]|SUV|hour|honest|heir|x-")
_EVERYDAY_NAMES = {"watercraft": "boat", "dining table": "table", "sports ball": "ball"}
_LABELLED = "object labelled "
_ORDINALS = (
    "another, a third, a fourth, a fifth, a sixth, a seventh, an eighth, a ninth, a tenth, an eleventh, a twelfth, "
    "a thirteenth, a fourteenth, a fifteenth"
).split(", ")
NUMBERS = "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen".split()


class Noun(NamedTuple):
    """How a category is spoken of: `unit` + `name` is one of them, as in "pair of " + "skis"."""

    name: str
    unit: str
    plural: str
    indefinite: str

    @property
    def is_label(self) -> bool:
        """Whether the name is no English noun, and so is quoted."""
        return self.unit == _LABELLED

    def one(self, adjectives: str = "", *, earlier: int = 0) -> str:
        """Name one, after `earlier` others: "a bus", "another bus", "a third bus", "a grey patch of smoke".

        `adjectives` ends in a space. They rule out "another", which would claim that the earlier ones share them.
        """
        if adjectives:
            return with_article(adjectives + self.unit + self.name)
        ordinal = _ORDINALS[earlier - 1 if earlier <= len(_ORDINALS) else 0]
        return f"{ordinal} {self.unit}{self.name}" if earlier else self.indefinite

    def definite(self, determiner: str) -> str:
        """Name one already known, with "the" or "this": "the skis", "this pair of skis"."""
        bare = determiner == "the" and not self.is_label
        return f"{determiner} {'' if bare else self.unit}{self.name}"

    def several(self, count: int, *, more: bool = False) -> str:
        """Name two or more: "three people", "two more buses", "40 cars"."""
        number = NUMBERS[count - 2] if count - 2 < len(NUMBERS) else count
        return f"{number} {'more ' if more else ''}{self.plural}"


@lru_cache(maxsize=4096)
def noun_for(category: str) -> Noun:
    """Return the noun of a category; a name that does not look like an English noun is quoted, never inflected."""
    name = " ".join(category.replace("_", " ").split())
    last = name.rpartition(" ")[2]
    already_plural = last.endswith("s") and not last.endswith(("ss", "us", "is")) and last not in _SINGULAR_IN_S
    if not _ENGLISH_LOOKING.fullmatch(name) or _NOT_A_NOUN.search(name) or (already_plural and last not in _PAIRS):
        label = "“" + re.sub("[“”]", "", " ".join(category.split())) + "”"
        return Noun(label, _LABELLED, f"objects labelled {label}", f"an object labelled {label}")
    spelled = " ".join(word.upper() if word in _INITIALISMS else word for word in name.split())
    if last in _PAIRS:
        unit = "pair"
    elif last in _PATCHES:
        unit = "patch"
    elif last in _PIECES and (last != "glass" or name == last):
        unit = "piece"
    else:
        return Noun(spelled, "", plural_of(spelled), with_article(spelled))
    return Noun(spelled, f"{unit} of ", f"{plural_of(unit)} of {spelled}", f"a {unit} of {spelled}")


def spoken_noun(category: str) -> Noun:
    """The same by its everyday name, where nobody says the category's."""
    return noun_for(_EVERYDAY_NAMES.get(category, category))


def with_article(phrase: str) -> str:
    return f"an {phrase}" if _VOWEL_SOUND.match(phrase) else f"a {phrase}"


def plural_of(name: str) -> str:
    if compound := re.fullmatch(r"(.+?)( (?:of|on|in|with|without) .+)", name):
        return plural_of(compound[1]) + compound[2]
    last = re.split("[ -]", name)[-1]
    if last in IRREGULAR_PLURALS:
        return name.removesuffix(last) + IRREGULAR_PLURALS[last]
    if last.endswith(_UNCHANGED_ENDINGS):
        return name
    if last.endswith("man") and last not in _REGULAR_MAN:
        return name[:-2] + "en"
    if last.endswith("shelf"):
        return name[:-1] + "ves"
    if last.endswith(("s", "x", "z", "ch", "sh")):
        return name + "es"
    return name[:-1] + "ies" if re.search("[^aeiou]y$", last) else name + "s"
