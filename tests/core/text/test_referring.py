import random
import re

import pytest

from mircaps_core.text.linking import SceneObject
from mircaps_core.text.referring import referring_expressions


def expressions(*objects):
    """Each object is its category, its left edge, its side and its captions."""
    scene = [SceneObject(str(at), kind, (x, 0, side, side), said) for at, (kind, x, side, *said) in enumerate(objects)]
    return list(referring_expressions(scene).values())


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([("bus", 0, 9, "A bus waits."), ("car", 50, 9)], ["A bus waits."]),
        ([("car", 0, 9, "A red car."), ("car", 1, 9, "A blue car.")], ["A red car.", "A blue car."]),
        ([("car", 0, 9, "A red car."), ("car", 1, 9, "A car that is parked.")], [None, None]),
        ([("car", 0, 9, "A silver car."), ("car", 1, 9, "A white car.")], [None, None]),
        ([("car", 0, 9, "A van waits."), ("truck", 50, 9)], ["The leftmost van waits."]),
        ([("person", 0, 30, "A man sits."), ("cyclist", 9, 9)], ["The largest man sits."]),
        ([("helmet", 0, 9, "A man in a red helmet."), ("person", 0, 50)], ["The red helmet."]),
        ([("bus", 0, 9, "A bus in the centre of the image."), ("bus", 50, 9)], ["The leftmost bus."]),
        ([("car", 0, 9), ("car", 20, 9, "A car waits."), ("car", 40, 9)], ["The second car from the left waits."]),
        ([("car", 0, 9), ("car", 20, 9, "A red car."), ("car", 40, 9)], ["The second car from the left: the red car."]),
    ],
)
def test_an_expression_gains_what_tells_it_apart_or_is_left_out(objects, expected):
    assert expressions(*objects) == expected


def test_read_back_an_expression_finds_its_own_box():
    rng, seen = random.Random(0), set()
    keys = {
        "left": lambda box: box[0] + box[2] / 2,
        "right": lambda box: -box[0] - box[2] / 2,
        "top": lambda box: box[1] + box[3] / 2,
        "lowest": lambda box: -box[1] - box[3] / 2,
        "largest": lambda box: -box[2] * box[3],
        "smallest": lambda box: box[2] * box[3],
    }
    for _ in range(300):
        boxes = [[rng.uniform(5, most) for most in (600, 400, 90, 90)] for _ in range(rng.randint(2, 8))]
        scene = [SceneObject(str(at), "watercraft", box, ["A boat is moving."]) for at, box in enumerate(boxes)]
        for region_id, text in referring_expressions(scene).items():
            if text:
                word, rank = re.search("|".join(keys), text)[0], ("second" in text) + 2 * ("third" in text)
                assert sorted(boxes, key=keys[word])[rank] is boxes[int(region_id)]
                seen |= {word, rank}
    assert seen == {*keys, 0, 1, 2}
