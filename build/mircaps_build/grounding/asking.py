"""What the stages share in their talk with a model: the words for a category, the sampling and the verifier."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from mircaps_build.captioning.dialogue import Captioner
from mircaps_build.captioning.recipe import Recipe
from mircaps_build.engines import Sampling
from mircaps_build.verification.things import stem, things_in, words_of
from mircaps_build.verification.verifier import Verifier
from mircaps_core.categories import category_of
from mircaps_core.text.nouns import noun_for
from mircaps_core.text.phrases import PEOPLE

# Besides the recipe's `other_names`. Each is true of every member, or the usual word for one.
_ALSO_CALLED = {
    "vehicle": "car, bus, truck, motorcycle, train, aircraft, watercraft",
    "animal": "bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe",
    " ".join([*PEOPLE, "passerby passersby figure individual"]): "person",
    "sofa": "couch",
    "television monitor screen": "tv",
    "fridge": "refrigerator",
    "mug glass": "cup",
    "purse bag": "handbag",
    "bag rucksack": "backpack",
    "bag luggage": "suitcase",
    "smartphone cellphone": "cell phone",
    "control": "remote",
    "desk": "dining table",
    "stove": "oven",
    "doughnut": "donut",
    "signal": "traffic light",
    "armchair stool seat": "chair",
    "computer": "laptop",
    "racquet": "tennis racket",
    "puppy": "dog",
    "kitten": "cat",
    "cattle bull calf": "cow",
    "lamb": "sheep",
    "necktie": "tie",
}
# Their last word is also a category, which they are not.
_COMPOUNDS = ("hot dog", "teddy bear")
_BEFORE_THE_NAME = re.compile(
    r"^.*?\b(?:patch|piece|pair|plume|column|cloud|flock|herd|line)(?:e?s)? of |^.*?\w's "
    r"|^an? (?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|\w+teen)th |^\w+ more |^(?:eleven|twelve|\w+teen) "
)
_MARKS = re.compile(
    r"\b(?:outlin\w+|highlighted|magenta|bounding box|cut[- ]?out|(?:object|id|obj) ?#?\d|sub-?image)|[\[\]{}<>\\]",
    re.I,
)


class Lexicon:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._stems: dict[str, frozenset[str]] = {}

    def name(self, category: str) -> str:
        """What prompts call it: "boat" for `watercraft`."""
        return self._recipe.names.get(category) or category.replace("_", " ")

    def stems(self, category: str) -> frozenset[str]:
        """Of the words that may name it."""
        if category not in self._stems:
            others = (words for words, members in _ALSO_CALLED.items() if category in members.split(", "))
            own = self._recipe.words_for(category.replace("_", " ")) | self._recipe.words_for(self.name(category))
            self._stems[category] = own | {stem(word) for words in others for word in words.split()}
        return self._stems[category]

    def agrees(self, phrase: str, category: str) -> bool:
        """Whether the noun phrase names such an object: "two women" do name `person`, and "a bus stop" no bus."""
        plain = phrase.lower().replace("\u2019", "'")
        if any((compound in plain) != (compound in category) for compound in _COMPOUNDS if compound[-3:] in category):
            return False
        things = things_in(_BEFORE_THE_NAME.sub("the ", plain, count=1))
        if things and (stem(things[0].split()[-1]) in self.stems(category) or category_of(things[0]) == category):
            return True
        # A label such as "no helmet" or "other" is no noun, and counts wherever it stands.
        is_label = " " in category or not things or noun_for(category).name.startswith("\u201c")
        return is_label and re.search(rf"(?<!\w){re.escape(category)}(?:e?s)?(?!\w)", plain) is not None

    def is_about(self, sentence: str, category: str) -> bool:
        """Whether the sentence opens with such an object: "A man holds a cup" is not about a cup."""
        words = words_of(sentence)[:8]
        first = (things_in(sentence) or [""])[0].split()
        # The subject may have run into an unknown verb, as in "A giraffe grazes".
        ends = (end for end, word in enumerate(words, 1) if word in first or not first)
        return any(self.agrees(" ".join(words[:end]), category) for end in ends) or self.agrees(sentence, category)


def speaks_of_marks(sentence: str) -> bool:
    """Whether it mentions the outlines or numbers, which the image in the dataset does not have."""
    return _MARKS.search(sentence) is not None


@dataclass
class Asking:
    """`captioner` holds the recipe and what is known of the models. `rejected` counts what is turned down."""

    captioner: Captioner
    constrains_json: bool = False
    rejected: Counter[str] = field(default_factory=Counter)

    @cached_property
    def lexicon(self) -> Lexicon:
        return Lexicon(self.captioner.recipe)

    def verifier(self, known: Collection[str], *, region: bool = False) -> Verifier | None:
        """For one view. `known` names things that need no check, and `region` says that it is the view of a box."""
        return Verifier(self.captioner.calibration, known, region=region) if self.captioner.verify else None

    def sampling(self, subject: int, attempt: int) -> Sampling:
        return self.captioner.recipe.sampling(subject, attempt)
