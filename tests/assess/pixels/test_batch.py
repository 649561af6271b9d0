import hashlib
import pickle
import threading
import time

import numpy as np
import pytest
from PIL import Image

from mircaps_assess.pixels.batch import ImageTask, measure_pictures
from mircaps_assess.pixels.memory import room_for
from tests.builders import encoded


def task_for(path, data):
    path.write_bytes(data)
    return ImageTask(str(path), hashlib.sha256(data).hexdigest(), 1)


@pytest.mark.parametrize("shape", [(1, 1), (2, 700), (700, 3), (431, 517)])
def test_plain_measures_follow_their_definitions(tmp_path, shape):
    rgb = np.random.default_rng(0).integers(0, (256, 200, 90), (*shape, 3), np.uint8)
    grey = (rgb @ [0.298936021293775, 0.587043074451121, 0.114020904255103]).round()
    around = np.pad(grey, 1, "reflect")
    laplacian = around[:-2, 1:-1] + around[2:, 1:-1] + around[1:-1, :-2] + around[1:-1, 2:] - 4 * grey

    (result,) = measure_pictures([task_for(tmp_path / "a.png", encoded(Image.fromarray(rgb), "PNG"))])

    expected = [*rgb.mean((0, 1)), *rgb.std((0, 1)), grey.mean(), grey.std(), laplacian.var()]
    assert result.plain == pytest.approx(expected, rel=1e-5)


def test_a_flat_image_has_no_contrast_at_all(tmp_path):
    (result,) = measure_pictures([task_for(tmp_path / "a.png", encoded(Image.new("L", (3001, 90), 251), "PNG"))])
    assert result.plain == [251, 251, 251, 0, 0, 0, 251, 0, 0]


def test_tasks_and_results_can_cross_to_another_process_and_damage_spoils_no_neighbour(tmp_path):
    good = encoded(Image.effect_noise((200, 200), 40))
    tasks = [task_for(tmp_path / "cut.jpg", good[:900]), task_for(tmp_path / "good.jpg", good)]

    cut, whole = pickle.loads(pickle.dumps(list(measure_pictures(pickle.loads(pickle.dumps(tasks))))))

    assert "cannot be decoded" in cut.damage
    assert not whole.damage
    assert np.isfinite(whole.quality).tolist() == [True] * 3


def test_the_largest_images_are_held_one_at_a_time():
    inside, most = [], []

    def hold():
        with room_for(7200 * 10800):
            inside.append(1)
            time.sleep(0.01)
            most.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=hold) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert most == [1, 1, 1, 1]


def test_a_png_too_large_to_copy_at_once_is_measured_whole(tmp_path):
    image = Image.new("L", (2100, 2100), 10)
    image.paste(110, (0, 2079, 2100, 2100))
    (result,) = measure_pictures([task_for(tmp_path / "a.png", encoded(image, "PNG"))._replace(quality=False)])
    assert result.plain[:3] == [11, 11, 11]
