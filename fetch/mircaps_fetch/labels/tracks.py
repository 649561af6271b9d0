"""Labels that follow objects through a clip: "CVAT for video" and MOT's `gt.txt`. Frames are counted from 0."""

import re
import sys
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from xml.etree.ElementTree import Element

from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.labels.cvat import CVAT_ROOT, box_of, unread_attributes
from mircaps_fetch.labels.model import CROWD, IGNORED, UNNAMED_CLASS, Box, ReadOptions, note_unread, number
from mircaps_fetch.labels.voc import elements_of
from mircaps_fetch.tree import Member, Unreadable

HIDDEN = "box dropped: the object is wholly hidden"
MALFORMED_ROW = "label skipped: malformed row"

# MOTChallenge's, from 1.
_MOT_CLASSES = (
    "person", "person on vehicle", "car", "bicycle", "motorcycle", "non motorized vehicle", "static person",
    "distractor", "occluder", "occluder on the ground", "occluder full", "reflection", "crowd",
)  # fmt: skip
_NO_CLASS_LIST = "A gt.txt with no labels.txt beside it has MOTChallenge's classes, where 1 is a person (see --map)."
_MOT_ROW = re.compile(rb'(?m)^[ "]*\d+(?:[ \t,;"]+-?[\d.]+){5}')
_LAST_FRAME = 10**9


@dataclass
class Tracks:
    """What one file says of one clip."""

    file: Member
    format: str
    # Those that were labelled, with or without objects.
    frames: range = range(sys.maxsize)
    size: tuple[float, float] | None = None
    video_name: str = ""
    boxes: dict[int, list[Box]] = field(default_factory=lambda: defaultdict(list))
    # Between two boxes of a track that are not in successive frames, the object moves evenly.
    gaps: list[tuple[int, Box, int, Box]] = field(default_factory=list)
    shown_in: dict[Hashable, list[int]] = field(default_factory=lambda: defaultdict(list))

    def add(self, track: Hashable, frame: int, box: Box) -> None:
        self.boxes[frame].append(box)
        if not box.dropped and frame in self.frames:
            self.shown_in[track].append(frame)

    def boxes_in(self, frames: Sequence[int]) -> list[list[Box] | None]:
        """For each of these frames, which are in order."""
        found = [list(self.boxes.get(frame, ())) if frame in self.frames else None for frame in frames]
        for start, first, end, last in self.gaps:
            for at in range(bisect_right(frames, start), bisect_left(frames, end)):
                share = (frames[at] - start) / (end - start)
                sides = zip(*((box.x1, box.y1, box.x2, box.y2) for box in (first, last)), strict=True)
                x1, y1, x2, y2 = (one + (other - one) * share for one, other in sides)
                if (boxes := found[at]) is not None:
                    boxes.append(Box(first.class_name, x1, y1, x2, y2, captions=first.captions))
        return found

    def frames_showing_all(self) -> tuple[int, ...]:
        """A few frames among which every track appears."""
        chosen = {self.frames.start}
        for frames in sorted(self.shown_in.values(), key=len):
            if chosen.isdisjoint(frames):
                chosen.add(sorted(frames)[len(frames) // 2])
        return tuple(sorted(chosen))


def is_mot(file: Member) -> bool:
    """Sets for text recognition have a `gt.txt` too."""
    return file.name.lower() == "gt.txt" and bool(
        file.path.endswith("gt/gt.txt") or _MOT_ROW.search(file.utf8()[:2000])
    )


def is_cvat_video(file: Member) -> bool:
    if file.suffix != ".xml" or not CVAT_ROOT.search((data := file.read().replace(b"\0", b""))[:2000]):
        return False
    return b"<track " in data or (b"<mode>interpolation<" in data and b"<image " not in data)


def mot_tracks(file: Member, names_file: Member | None, options: ReadOptions, report: Report) -> Tracks:
    """Rows of frame, track, left, top, width, height, and perhaps a flag, a class and the share that is visible."""
    listed = list(filter(None, map(str.strip, names_file.text().splitlines()))) if names_file else _MOT_CLASSES
    names, tracks = {str(at): name for at, name in enumerate(listed, 1)}, Tracks(file, "mot")
    bad_lines = []
    for line_number, line in enumerate(file.text().replace('"', "").splitlines(), 1):
        if not (line := line.strip().rstrip(",; \t")) or line.startswith("#"):
            continue
        separator = next((mark for mark in ";\t," if mark in line), None)
        try:
            frame, track, x, y, width, height, *more = map(number, line.split(separator))
            if frame == 0:
                raise MircapsError(f"{file.path} has a frame 0 (line {line_number}). MOT counts from 1: add 1 to each.")
            if not 1 <= frame < _LAST_FRAME or frame % 1:
                raise ValueError
        except ValueError:
            bad_lines.append(line_number)
            continue
        # MOT15 has a place in the world where the later sets have the class, and labels only people.
        has_class = len(more) in (2, 3) and more[1] >= 0
        class_id = f"{more[1]:g}" if has_class else "1"
        name = class_id if class_id in options.class_names else names.get(class_id, class_id)
        dropped = IGNORED if more[:1] == [0] else HIDDEN if has_class and more[2:] == [0] else ""
        dropped = dropped or (CROWD if name == "crowd" else "" if name != class_id else UNNAMED_CLASS)
        own = (track, name) if track >= 0 else name
        tracks.add(own, int(frame) - 1, Box(name, x, y, x + width, y + height, dropped))
    if not tracks.boxes:
        raise MircapsError(
            f"{file.path} has no row of MOT's `frame, id, left, top, width, height`. To add the images without labels, "
            "give --format images."
        )
    for line_number in bad_lines:
        report.add(MALFORMED_ROW, file.path, f"line {line_number}")
    if not names_file:
        report.note_once(_NO_CLASS_LIST)
    return tracks


def cvat_tracks(file: Member, report: Report) -> Tracks:
    tracks, unread = Tracks(file, "cvat-video"), set[str]()
    try:
        for element in elements_of(file.read()):
            if element.tag == "meta":
                _read_meta(element, tracks)
            elif element.tag == "track":
                _read_track(element, tracks, report)
                unread |= unread_attributes(element)
                element.clear()
    except (Unreadable, ValueError) as error:
        raise MircapsError(f"{file.path} cannot be read: {error}. Export it from CVAT again.") from None
    note_unread(report, file.path, unread)
    return tracks


def _read_meta(meta: Element, tracks: Tracks) -> None:
    if len(meta.findall(".//task")) > 1:
        raise MircapsError(f"{tracks.file.path} holds several videos' tracks. Export each CVAT task by itself.")
    step = re.search(r"step=\s*([1-9]\d*)", meta.findtext(".//frame_filter") or "")
    start, stop = (int(meta.findtext(f".//{name}") or -1) for name in ("start_frame", "stop_frame"))
    tracks.frames = range(max(start, 0), stop + 1 if stop >= 0 else sys.maxsize, int(step[1]) if step else 1)
    tracks.video_name = (meta.findtext(".//source") or "").strip()
    if (size := meta.find(".//original_size")) is not None:
        tracks.size = number(size.findtext("width")), number(size.findtext("height"))


def _read_track(track: Element, tracks: Tracks, report: Report) -> None:
    key, shapes = len(tracks.shown_in), []
    for shape in track:
        if (frame := shape.get("frame", "").strip()).isdecimal() and len(frame) < len(str(_LAST_FRAME)):
            shapes.append((int(frame), box_of(shape, tracks.size, track.get("label")), shape.get("outside") == "1"))
        else:
            report.add(MALFORMED_ROW, tracks.file.path, f"a {shape.tag} of track {track.get('id')} has no frame")
    shapes.sort(key=lambda shape: shape[0])
    for frame_number, box, outside in shapes:
        if not outside:
            tracks.add(key, frame_number, box)
    for (start, first, outside), (end, last, _) in pairwise(shapes):
        if end - start > tracks.frames.step and not (outside or first.dropped or last.dropped):
            tracks.gaps.append((start, first, end, last))
