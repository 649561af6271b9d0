"""CHAIR (Rohrbach et al., "Object Hallucination in Image Captioning", 2018): how many named objects are not there.

Only COCO's 80 categories count. An object is there if an image's labels or reference captions have it.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from mircaps_core.text.nouns import noun_for

# A category a line, then its other names. The list is ours and shorter than the authors'; `Chair` takes theirs too.
COCO_NAMES = """
person, man, woman, boy, girl, child, kid, baby, toddler, teenager, adult, lady, guy, gentleman, mother, father, bride, groom, player, batter, catcher, umpire, skier, snowboarder, surfer, skateboarder, skater, rider, cyclist, biker, driver, passenger, pedestrian, worker, officer, policeman, soldier, chef, student, spectator
bicycle, bike
car, automobile, sedan, hatchback, taxi, suv, jeep, van, minivan
motorcycle, motorbike, motor bike, dirt bike, scooter, moped
airplane, aeroplane, plane, aircraft, airliner, jet, jetliner, biplane
bus, minibus, trolley
train, locomotive, tram
truck, pickup, pickup truck, lorry, firetruck
boat, ship, sailboat, yacht, ferry, canoe, kayak, barge, tugboat, vessel, watercraft
traffic light, traffic signal, stoplight, stop light
fire hydrant, hydrant
stop sign
parking meter
bench
bird, duck, goose, swan, gull, seagull, pigeon, crow, sparrow, parrot, owl, eagle, pelican, heron, ostrich, rooster
cat, kitten
dog, puppy, terrier, retriever, poodle, bulldog, husky
horse, pony, foal
sheep, lamb, goat
cow, cattle, bull, calf, ox, bison, buffalo
elephant
bear, panda
zebra
giraffe
backpack, rucksack
umbrella, parasol
handbag, purse, briefcase
tie, necktie, bow tie
suitcase, luggage
frisbee
skis, ski
snowboard
sports ball, ball
kite
baseball bat, bat
baseball glove, mitt
skateboard
surfboard
tennis racket, racket, racquet
bottle
wine glass, wineglass
cup, mug
fork
knife
spoon
bowl
banana
apple
sandwich, burger, hamburger
orange
broccoli
carrot
hot dog, hotdog
pizza
donut, doughnut
cake, cupcake, cheesecake
chair, armchair, stool
couch, sofa
potted plant, houseplant
bed
dining table, table, desk
toilet, urinal
tv, television, monitor
laptop, computer, laptop computer
mouse
remote
keyboard
cell phone, phone, cellphone, mobile phone, smartphone
microwave, microwave oven
oven, stove
toaster
sink
refrigerator, fridge
book
clock
vase
scissors
teddy bear
hair drier, hair dryer
toothbrush
"""  # noqa: E501

# Phrases in which a category's word names something else.
_FALSE_FRIENDS = re.compile(
    r"\b(?:(?:baby|adult) (?=bird|cat|dog|horse|sheep|cow|elephant|bear|zebra|giraffe|animal)"
    r"|passenger (?=jet|train|plane|bus)|train (?=track)|(?<=toilet )seat)"
)
_LONGEST_NAME = 3


@dataclass(frozen=True)
class ChairScore:
    captions: int = 0
    hallucinating_captions: int = 0
    mentions: int = 0
    hallucinated_mentions: int = 0

    @property
    def correct_mentions(self) -> int:
        return self.mentions - self.hallucinated_mentions

    @property
    def chair_i(self) -> float:
        """The share of object mentions that are wrong."""
        return self.hallucinated_mentions / max(1, self.mentions)

    @property
    def chair_s(self) -> float:
        """The share of captions with a wrong mention."""
        return self.hallucinating_captions / max(1, self.captions)


@dataclass(frozen=True)
class Chair:
    """`names` is in the form of `COCO_NAMES`, which is also that of the authors' `synonyms.txt`."""

    names: str = COCO_NAMES

    def mentions(self, caption: str) -> list[str]:
        """The category of each mention, in reading order. The longest name wins: a hot dog is no dog."""
        words, found, at = re.findall(r"[^\W\d_]+", _FALSE_FRIENDS.sub("", caption.lower())), [], 0
        while at < len(words):
            names = (words[at : at + length] for length in range(_LONGEST_NAME, 0, -1))
            name = next((name for name in names if " ".join(name) in self._categories), None)
            if name:
                found.append(self._categories[" ".join(name)])
            at += len(name) if name else 1
        return found

    def present(self, categories: Iterable[str], references: Iterable[str] = ()) -> set[str]:
        """What an image holds, by its labels and its reference captions."""
        return {category for text in (*categories, *references) for category in self.mentions(text)}

    def score(self, captions: Mapping[str, Iterable[str]], present: Mapping[str, set[str]]) -> ChairScore:
        """Both are keyed by image."""
        wrong = [
            [category not in present[image] for category in self.mentions(caption)]
            for image, own in captions.items()
            for caption in own
        ]
        return ChairScore(len(wrong), sum(map(any, wrong)), sum(map(len, wrong)), sum(map(sum, wrong)))

    @cached_property
    def _categories(self) -> dict[str, str]:
        lines = [[name.strip() for name in line.lower().split(",")] for line in self.names.splitlines()]
        exact = {name: line[0] for line in lines for name in line if name}
        plurals = {name + "s": category for name, category in exact.items()}
        return plurals | {noun_for(name).plural.lower(): category for name, category in exact.items()} | exact
