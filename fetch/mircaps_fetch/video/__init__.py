"""Videos as images: the chosen frames of each, written once as JPEG files."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import replace_file, write_small
from mircaps_core.folder.store import digest
from mircaps_core.parallel import on_threads
from mircaps_core.progress import Advance
from mircaps_fetch.tree import Member, Unreadable

if TYPE_CHECKING:
    from mircaps_fetch.video.decoding import Moment

MOST_KEPT_FRAMES = 1_000_000


class FrameChoice(NamedTuple):
    """Without `fps`: the frames in which something changed, and those that are `required`."""

    fps: float | None = None
    # The only frames that may be kept, if the video has labels.
    labelled: range | None = None
    required: tuple[int, ...] = ()


class Frame(NamedTuple):
    number: int
    time: float
    sha256: str
    size: int


class Extracted(msgspec.Struct):
    frames: list[Frame]
    # How many frames were decoded, and why others may be missing.
    length: int
    damage: str


def extract(
    video: Member, choice: FrameChoice, images: Path, stored: Callable[[], Mapping[str, str]], advance: Advance
) -> tuple[Extracted, list[Member]]:
    """The chosen frames, and a file for each. `advance` gets bytes of the video. Raises Unreadable.

    New frames are written into `images`. `stored` gives the source's files by SHA-256.
    """

    def file_of(frame: Frame) -> str | None:
        waiting = images / frame.sha256
        return str(waiting) if waiting.exists() else stored().get(frame.sha256)

    record = images.parent / "videos" / f"{digest(video.path, video.stamp, repr(choice))}.json"
    found = None
    with suppress(FileNotFoundError, msgspec.DecodeError):
        found = msgspec.json.decode(record.read_bytes(), type=Extracted)
    if found and all(map(file_of, found.frames)):
        advance(video.size)
    else:
        found = _decode(video, choice, images, advance)
        replace_file(record, [msgspec.json.encode(found)])
    paths = (f"{video.path}/{video.stem}_{frame.number:06}.jpg" for frame in found.frames)
    pairs = zip(paths, found.frames, strict=True)
    return found, [Member(path, frame.size, frame.sha256, file_of(frame) or "") for path, frame in pairs]


def _decode(file: Member, choice: FrameChoice, directory: Path, advance: Advance) -> Extracted:
    from mircaps_fetch.video.decoding import Video, as_jpeg, evenly, where_changed

    labelled, required, length = choice.labelled, set(choice.required), 0
    extra: list[Frame] = []

    def save(moment: "Moment") -> Frame:
        # Labels were drawn on the pixels as they are stored.
        data = as_jpeg(moment.frame, video.pixel_shape if labelled is None else 1)
        # Two threads may save the same bytes, so each writes under its frame's number first.
        write_small(draft := f"{directory}/{moment.number}", data)
        os.replace(draft, directory / (sha256 := hashlib.sha256(data).hexdigest()))
        return Frame(moment.number, round(moment.time, 3), sha256, len(data))

    def candidates(moments: Iterable["Moment"]) -> Iterator["Moment"]:
        nonlocal length
        for moment in moments:
            length = moment.number + 1
            if moment.number in required and not choice.fps:
                extra.append(save(moment))
            if labelled is None or moment.number in labelled:
                yield moment

    # After a lost frame, labels would be put on the wrong ones.
    with closing(Video(file, stop_at_damage=labelled is not None)) as video:
        moments = candidates(video.moments(advance))
        frames = {}
        for frame in on_threads(save, evenly(moments, choice.fps) if choice.fps else where_changed(moments), 1):
            frames[frame.number] = frame
            if len(frames) > MOST_KEPT_FRAMES:
                raise MircapsError(
                    f"{file.path} gives over {MOST_KEPT_FRAMES:,} frames, the limit. Give a lower --fps."
                )
    if not length:
        raise Unreadable(video.damage or "it has no frames")
    return Extracted(sorted({*frames.values(), *extra}), length, video.damage)
