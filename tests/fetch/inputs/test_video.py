import json
import zipfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from mircaps_core.errors import MircapsError
from mircaps_fetch import add, video
from mircaps_fetch.video import decoding
from tests.builders import coco_json, is_red, jpeg, make_image, rows, write

SIZE = (192, 128)


def film(path, frames, rate=10, codec="libx264", setup=lambda stream: None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate, {"preset": "ultrafast", "crf": "18"} if codec == "libx264" else {})
        for number, frame in enumerate(frames):
            if not number:
                stream.cctx.width, stream.cctx.height = frame.size
                setup(stream)
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return Path(path)


def car_at(frame):
    return (4 * frame, 40, 24, 16)


def drive(count=30, seed=0):
    return (make_image(seed, SIZE, red=car_at(frame)) for frame in range(count))


def frames_of(root):
    return [row | json.loads(row["metadata"]) for row in rows(root, "image")]


def assert_boxes_are_on_the_car(found):
    for row in found:
        for x, y, width, height in row["objects"]["bbox"]:
            assert is_red(row["image"].crop((x + 1, y + 1, x + width - 1, y + height - 1))), row["frame"]


def test_an_empty_yard_gives_a_few_frames_and_nobody_who_crosses_it_is_missed(root):
    yard, font = np.asarray(make_image(0, (384, 216))), ImageFont.load_default(12)
    noise = np.random.default_rng(0).normal(0, 4, (7, 216, 384, 1)).astype(np.float32)

    def frame(number):
        time = number / 5
        image = Image.fromarray((yard * np.float32(1 - time / 600) + noise[number % 7]).clip(0, 255).astype(np.uint8))
        draw = ImageDraw.Draw(image)
        draw.text((4, 4), f"2024-05-01 12:{time // 60:02.0f}:{time % 60 // 1:02.0f}", "white", font, stroke_width=1)
        for start, seconds in ((40, 4), (100, 0.5)):
            if 0 <= (way := (time - start) / seconds) < 1:
                draw.rectangle((20 + 340 * way, 150, 25 + 340 * way, 164), (200, 180, 170))
        return image

    add(film("yard.mp4", map(frame, range(650)), rate=5), "cam")

    times = [row["time"] for row in frames_of(root)]
    assert sum(40 <= time < 44 for time in times) >= 3 and sum(100 <= time < 100.5 for time in times) == 1
    assert sum(not 40 <= time < 44 for time in times) <= 7


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.AVI", "mpeg4"), ("a.h264", "libx264")])
def test_fps_samples_evenly_and_rows_record_the_clip_and_time(root, name, codec):
    summary = add(film(name, drive(40), rate=25, codec=codec), "cam", fps=2.5)

    assert summary.format == "video"
    assert [(row["image_id"], row["clip"], row["frame"], row["time"]) for row in frames_of(root)] == [
        (f"cam/a_{frame:06}", name, frame, frame / 25) for frame in (0, 10, 20, 30)
    ]


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True), (90, True)])
def test_a_turned_video_comes_in_upright(root, degrees, mirrored):
    stored = make_image(0, SIZE, red=(8, 8, 40, 24))
    add(film("a.mp4", [stored], setup=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)), "cam")

    shown = stored.rotate(degrees, expand=True)
    shown = shown.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else shown
    assert np.abs(np.asarray(frames_of(root)[0]["image"], float) - np.asarray(shown)).mean() < 4


def test_narrow_pixels_are_widened(root):
    def setup(stream):
        stream.cctx.sample_aspect_ratio = Fraction(2)

    add(film("a.mp4", drive(1), setup=setup), "cam")

    assert frames_of(root)[0]["image"].size == (384, 128)


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mpeg4"), ("a.mkv", "libx264")])
def test_a_camera_may_write_its_tags_in_any_encoding(root, name, codec):
    def setup(stream):
        stream.metadata["title"] = stream.container.metadata["title"] = "Entrance"

    clip = film(name, drive(1), codec=codec, setup=setup)
    assert clip.read_bytes().count(b"Entrance") == 2
    clip.write_bytes(clip.read_bytes().replace(b"Entrance", "东门入口".encode("gbk")))

    add(clip, "cam")

    assert [row["frame"] for row in frames_of(root)] == [0]


def test_each_clip_of_a_folder_stays_in_one_split(root):
    for clip in range(24):
        film(f"in/day{clip}/cam.mp4", (make_image(100 * clip + frame) for frame in range(3)), rate=Fraction(1, 20))

    add("in", "cam", fps=1)

    splits = {(row["clip"], row["split"]) for row in frames_of(root)}
    assert len(splits) == 24 and len({split for _, split in splits}) > 1


def test_adding_a_video_again_changes_nothing_and_decodes_only_new_ones(root, monkeypatch):
    film("in/a.mp4", drive())
    first, manifest = add("in", "cam"), (root / "manifest.json").read_bytes()
    opened, video = [], decoding.Video
    monkeypatch.setattr(decoding, "Video", lambda file, **options: opened.append(file.path) or video(file, **options))

    assert (add("in", "cam").new_images, opened) == (0, [])
    assert (root / "manifest.json").read_bytes() == manifest
    Path("in/a.mp4").touch()
    assert (add("in", "cam").new_images, opened) == (0, ["a.mp4"])
    film("in/b.mp4", drive(seed=1))
    second = add("in", "cam")
    assert (second.images - second.new_images, opened) == (first.images, ["a.mp4", "b.mp4"])
    assert not list(root.glob("work/cam/unpacked/*"))


def test_videos_past_the_limits_are_refused(root, monkeypatch):
    path = film("in/a.mp4", drive(5))
    monkeypatch.setattr(video, "MOST_KEPT_FRAMES", 3)
    with pytest.raises(MircapsError, match=r"over 3 frames, the limit\. Give a lower --fps"):
        add(path, "x", fps=10)
    assert add(path, "x", fps=5).images == 3

    monkeypatch.setattr(decoding, "MOST_FRAME_PIXELS", 256 * 128)
    film("in/large.mp4", [make_image(1, (384, 256))])
    summary = add("in", "y", fps=5)

    assert (summary.images, summary.counts) == (3, {"video dropped: unreadable": 1})
    assert "over 32,768 pixels, the limit" in summary.report.read_text()


def test_no_option_is_offered_for_files_that_cannot_reach_a_videos_frames(root):
    film("in/a.mp4", drive(5))
    write("in", {"x.json": coco_json({"f.png": [("car", (1, 1, 9, 9))]}), "c.csv": "file,caption\na.mp4,A car drives."})
    with pytest.raises(MircapsError, match="give --format video"):
        add("in", "x")

    assert {"Not read: x.json.", "Not read: c.csv."} <= set(add("in", "x", format="video").notes)


def test_damaged_videos_and_playlists_are_counted(root):
    whole = film("whole.mp4", drive(), movflags="faststart").read_bytes()
    playlist = "ffconcat version 1.0\nfile cut.mp4\n"
    write("in", {"cut.mp4": whole[: len(whole) * 3 // 4], "empty.mp4": b"", "list.mp4": playlist, "a.jpg": jpeg(5)})

    summary = add("in", "cam", fps=10)

    assert summary.counts == {"video dropped: unreadable": 2, "video read in part: it is damaged or cut short": 1}
    assert 2 < summary.images < 31
    with pytest.raises(MircapsError, match="video dropped: unreadable"):
        add("in/empty.mp4", "cam")
    with pytest.raises(MircapsError, match="--fps cannot be 0"):
        add("whole.mp4", "cam", fps=0)


def gt_rows(frames, track=1, end="1,1,1"):
    return "".join(f"{frame + 1},{track},{','.join(map(str, car_at(frame)))},{end}\n" for frame in frames)


def test_mot_labels_a_video_in_an_archive_and_every_track_is_shown(root):
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.write(film("a.mp4", drive()), "a/a.mp4")
        archive.writestr("a/gt/gt.txt", gt_rows(range(30)) + "8,2,4,44,1,1,1,2,1\n" + gt_rows([99]))
        archive.writestr("a/gt/labels.txt", "car\nbird\n")

    summary = add("in.zip", "cam")

    found = frames_of(root)
    assert [row["objects"]["category"] for row in found if row["frame"] == 7] == [["car", "bird"]]
    assert all(row["objects"]["bbox"][0] == list(car_at(row["frame"])) for row in found)
    assert_boxes_are_on_the_car(row for row in found if row["frame"] != 7)
    assert summary.counts["frame's labels skipped: the frame was not kept (--fps keeps more)"] == 30 - len(found)
    assert summary.counts["label skipped: its image is missing"] == 1


def test_mot_challenge_sequences_keep_their_own_labels_classes_and_splits(root):
    files = {}
    for seed, (name, end) in enumerate({"train/s-02": "1,1,0.5", "train/s-04": "1,-1,-1,-1", "test/s-01": ""}.items()):
        files |= {f"{name}/img1/{n + 1:06}.jpg": jpeg(10 * seed + n, SIZE, car_at(n)) for n in range(3)}
        files |= {f"{name}/gt/gt.txt": gt_rows([0, 2], end=end)} if end else {}
    files["train/s-02/gt/gt.txt"] += gt_rows([1], 2, "0,7,1") + gt_rows([1], 3, "1,1,0") + "oops\n"

    summary = add(write("in", files), "mot", keep_splits=True)

    found = [row for row in frames_of(root) if "clip" in row]
    assert sorted((row["clip"], row["frame"], row["objects"]["category"]) for row in found) == [
        (clip, frame, ["person"] * (frame != 1)) for clip in ("train/s-02", "train/s-04") for frame in range(3)
    ]
    assert_boxes_are_on_the_car(found)
    assert summary.rows["image"] == {"train": 6, "test": 3}
    assert {reason: count for reason, count in summary.counts.items() if "renamed" not in reason} == {
        "box dropped: marks an area to ignore": 1,
        "box dropped: the object is wholly hidden": 1,
        "label skipped: malformed row": 1,
        "image kept without labels: no tracks are for it": 3,
    }


def cvat(source, shapes, frames="<start_frame>4</start_frame><stop_frame>24</stop_frame>"):
    boxes = "".join(
        f'<box frame="{frame}" outside="{outside}" xtl="{4 * frame}" ytl="40" xbr="{4 * frame + 24}" ybr="56"/>'
        for frame, outside in shapes
    )
    meta = f"<meta><task>{frames}<frame_filter>step=2</frame_filter></task><source>{source}</source></meta>"
    return f'<annotations>{meta}<track id="0" label="car">{boxes}</track></annotations>'


def test_cvat_tracks_are_interpolated_within_the_frames_of_their_task(root):
    film("in/a.mp4", drive())
    film("in/b.mp4", drive(1, seed=1))

    add("in", "cam", labels=write("l", {"x.xml": cvat("a.mp4", [(6, 0), (16, 0), (18, 1)])}) / "x.xml", fps=10)

    found = frames_of(root)
    assert [(row["frame"], len(row["objects"]["bbox"])) for row in found if row["clip"] == "a.mp4"] == [
        (frame, 6 <= frame <= 16) for frame in range(4, 25, 2)
    ]
    assert_boxes_are_on_the_car(found)


def test_tracks_that_could_be_another_clips_are_refused(root):
    film("in/a.mp4", drive(1))
    film("in/b.mp4", drive(1, seed=1))

    with pytest.raises(MircapsError, match=r"gt.txt could label a.mp4 or b.mp4"):
        add(write("in", {"gt.txt": gt_rows([0])}), "cam")
    with pytest.raises(MircapsError, match="has no row of MOT"):
        add(write("failed", {"gt/gt.txt": "", "img1/1.jpg": jpeg(0)}), "cam")
    assert add("in/a.mp4", "cam", labels="in/gt.txt").boxes == 1


def test_real_exports_and_a_real_clip(root, shared_data):
    add(shared_data / "tool_exports/mot", "mot")
    add(shared_data / "tool_exports/cvat_video", "cvat")
    add(shared_data / "video/car-detection.mp4", "road")

    found = frames_of(root)
    boxes = [(row["image_id"], row["objects"]["category"], row["objects"]["bbox"]) for row in found]
    assert ("mot/000001", ["label_2"], [[0, 4, 4, 8]]) in boxes
    times = [row["time"] for row in found if row["source"] == "road"]
    assert len(times) < 20 and all(any(start < time < start + 2 for time in times) for start in (5, 16, 26))
