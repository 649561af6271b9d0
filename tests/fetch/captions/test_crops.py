import pytest

from mircaps_core.columns import texts
from mircaps_fetch.captions.crops import parse_crop_names
from mircaps_fetch.captions.names import ImageNames, Miss
from mircaps_fetch.labels.model import LabelledImage
from mircaps_fetch.tree import Member

FILES = ["a.jpg", "a_car.jpg", "Café-猫.png", f"b_jpg.rf.{'0' * 32}.jpg", "one/c.jpg", "two/c.jpg"]


@pytest.mark.parametrize(
    ("name", "image", "keys"),
    [
        ("A_3.JPG", 0, {"index": "3"}),
        ("café-猫_fire_truck_12.jpg", 2, {"index": "12", "category": "fire truck"}),
        ("b_1_2_3_4.jpg", 3, {"bbox": "1 2 3 4"}),
        ("two/c_0.jpg", 5, {"index": "0"}),
        ("c_0.jpg", Miss.SEVERAL_IMAGES, {"index": "0"}),
        ("a_car_1.jpg", Miss.SEVERAL_IMAGES, {}),
        ("a_dog_1.jpg", Miss.UNKNOWN_IMAGE, {}),
        ("", Miss.UNKNOWN_IMAGE, {}),
    ],
)
def test_a_crops_name_is_split_only_where_one_reading_fits(name, image, keys):
    blank = [""] * len(FILES)
    names = ImageNames([LabelledImage(Member(path, 0, "", "")) for path in FILES], blank, blank)

    images, found = parse_crop_names(texts(["other", name]), names.find_all, {"car", "fire truck"}.__contains__)

    assert images.tolist() == [Miss.UNKNOWN_IMAGE, image]
    assert {key: column[1].as_py() for key, column in found.items()} == keys
