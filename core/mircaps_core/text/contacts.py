"""Which object is on, in, held by or worn by which. Boxes overlap by chance, so all but wearing need masks."""

from collections.abc import Sequence
from typing import Literal

from mircaps_core.masks import share_within
from mircaps_core.text.linking import SceneObject, area_of
from mircaps_core.text.phrases import is_person

Contact = Literal["wearing", "holding", "carrying", "on", "in", "part"]

_FOOD = frozenset(["apple", "banana", "orange", "broccoli", "carrot", "donut", "cake", "sandwich", "hot dog", "pizza"])
_TABLEWARE = frozenset(["bottle", "wine glass", "cup", "fork", "knife", "spoon", "bowl", "plate", "vase"])
_SMALL = frozenset(["book", "laptop", "cell phone", "remote", "keyboard", "mouse", "scissors"])
_HELD = frozenset(["cell phone", "remote", "toothbrush", "tennis racket", "baseball bat"])
_TABLES, _SEATS = ("dining table", "table", "desk"), ("bed", "couch", "sofa", "bench")
_RESTS_ON: dict[str, tuple[str, ...]] = (
    dict.fromkeys(_FOOD | _TABLEWARE, _TABLES)
    | dict.fromkeys(_SMALL, _TABLES + _SEATS)
    | dict.fromkeys(["cat", "dog", "teddy bear"], _SEATS)
)
# Between which shares of a person's height, from the top, its centre lies, and the least share of their width it has.
_ON_THE_BODY = {"helmet": (0, 0.25, 0.2), "head": (0, 0.5, 0.1), "vest": (0.2, 0.8, 0.4), "tie": (0.15, 0.8, 0.04)}
_MOSTLY = 0.8

NEED_MASKS = frozenset(_RESTS_ON) | _HELD
"""An image without any of these needs no mask."""

CARRIED = NEED_MASKS | frozenset(_ON_THE_BODY)


def contact_of(
    item: SceneObject, objects: Sequence[SceneObject], size: list[int]
) -> tuple[Contact, SceneObject] | None:
    """How it touches which of `objects`, if just one can be meant. `size` is the image's height and width."""
    x, y, width, height = item.bbox
    near = [
        other
        for other in objects
        if other.bbox[0] < x + width
        and x < other.bbox[0] + other.bbox[2]
        and other.bbox[1] < y + height
        and y < other.bbox[1] + other.bbox[3]
        and other is not item
    ]
    people = [other for other in near if is_person(other.category)]
    if item.category in _ON_THE_BODY:
        wearers = [person for person in people if _is_on_the_body(item, person)]
        if item.category == "head":
            return ("part", wearers[0]) if wearers else None
        return ("wearing", wearers[0]) if len(wearers) == 1 else None
    if not (mask := item.mask) or not all(person.mask for person in people):
        return None

    def covering(hosts: Sequence[SceneObject], least: float) -> list[SceneObject]:
        larger = (host for host in hosts if area_of(host) > area_of(item))
        return [host for host in larger if host.mask and share_within(mask, host.mask, size) > least]

    bowls = [other for other in near if other.category == "bowl" and item.category in _FOOD]
    supports = [other for other in near if other.category in _RESTS_ON.get(item.category, ())]
    if not (bowls or supports or item.category in _HELD):
        return None
    touching, holders, carriers = covering(people, 0.01), covering(bowls, _MOSTLY), covering(supports, _MOSTLY)
    if touching:  # what a person touches may be in the air above the table
        contact: Contact = "carrying" if item.category == "cell phone" else "holding"  # it may be on a belt
        return (contact, touching[0]) if len(touching) == 1 and item.category in _HELD and not carriers else None
    if holders:
        return ("in", holders[0]) if len(holders) == 1 else None
    return ("on", carriers[0]) if len(carriers) == 1 else None


def _is_on_the_body(item: SceneObject, person: SceneObject) -> bool:
    (x, y, width, height), (left, top, across, down) = item.bbox, person.bbox
    highest, lowest, narrowest = _ON_THE_BODY[item.category]
    return (
        top + highest * down <= y + height / 2 <= top + lowest * down
        and min(x + width, left + across) - max(x, left) >= _MOSTLY * width
        and width >= narrowest * across
    )
