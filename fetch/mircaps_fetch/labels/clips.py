"""Videos and folders of numbered frames, with the tracks that label them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from mircaps_core.columns import texts
from mircaps_core.errors import MircapsError
from mircaps_core.progress import Advance, progress
from mircaps_core.report import Report
from mircaps_fetch.labels.model import Labelled, LabelledImage, ReadOptions, classes_of
from mircaps_fetch.labels.pairing import MISSING_IMAGE, folded, images_in
from mircaps_fetch.labels.tracks import Tracks, cvat_tracks, is_cvat_video, is_mot, mot_tracks
from mircaps_fetch.tree import VIDEO_SUFFIXES, Member, Unreadable
from mircaps_fetch.video import FrameChoice, extract

NOT_KEPT = "frame's labels skipped: the frame was not kept (--fps keeps more)"
NO_TRACKS = "image kept without labels: no tracks are for it"

_NUMBER = re.compile(r"\d{1,9}$")


def find_videos(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    return [each for each in members if each.suffix in VIDEO_SUFFIXES]


def find_cvat(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    return list(filter(is_cvat_video, members))


def find_mot(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    return list(filter(is_mot, members))


def read_cvat(members: Sequence[Member], report: Report, options: ReadOptions) -> Labelled:
    return read_videos(members, report, options, _required(find_cvat(members, options)))


def read_mot(members: Sequence[Member], report: Report, options: ReadOptions) -> Labelled:
    return read_videos(members, report, options, _required(find_mot(members, options)))


def _required(files: list[Member]) -> list[Member]:
    if not files:
        raise MircapsError(
            "There is no gt.txt or CVAT file of that format. Give it with --labels, or leave --format out."
        )
    return files


def read_videos(
    members: Sequence[Member], report: Report, options: ReadOptions, files: Sequence[Member] = ()
) -> Labelled:
    """`files` hold tracks. Images that lie beside the videos come in too."""
    videos = find_videos(members, options)
    names = {each.directory: each for each in members if each.name.lower() == "labels.txt"}
    folders = defaultdict(list)
    for image in images_in(members):
        folders[image.directory].append(image)
    numbered = [name for name, images in folders.items() if all(_NUMBER.search(each.stem) for each in images)]
    tracks_of: dict[str, Tracks] = {}
    for file in files:
        own = (
            mot_tracks(file, names.get(file.directory), options, report) if is_mot(file) else cvat_tracks(file, report)
        )
        if (other := tracks_of.setdefault(clip := _clip_of(own, videos, numbered), own)) is not own:
            raise MircapsError(
                f"{other.file.path} and {file.path} both seem to label {clip or 'the images'}. "
                "Put each in a folder with its own clip, or give one with --labels."
            )
    images: list[LabelledImage] = []
    for directory, frames in folders.items():
        images += (
            _numbered_frames(frames, tracks_of[directory], report)
            if directory in tracks_of
            else map(LabelledImage, frames)
        )
    with progress("Reading videos", sum(video.size for video in videos), in_bytes=True) as advance:
        for video in videos:
            images += _video_frames(video, tracks_of.get(video.path), options, advance, report)
    if files:
        report.add_all(NO_TRACKS, texts([image.member.path for image in images if image.boxes is None]))
    format = next((tracks.format for tracks in tracks_of.values()), "video")
    beside = [each for each in members if each.name.lower() == "seqinfo.ini"]
    read = [*files, *videos, *beside, *(names[each.directory] for each in files if each.directory in names)]
    return Labelled(format, images, classes_of(images), files=read)


def _clip_of(tracks: Tracks, videos: Sequence[Member], folders: Sequence[str]) -> str:
    """The path of the video or folder that the tracks are for: the one that they name, or else the nearest."""
    file = tracks.file
    named = {folded(posixpath.splitext(name)[0]) for name in (tracks.video_name, *file.path.split("/"))}
    # A folder of frames goes before a video beside it: MOT's sets ship a preview.
    candidates = [(folder, bool(named & set(folded(folder).split("/")) - {""}), True) for folder in folders]
    candidates += [(video.path, folded(video.stem) in named, False) for video in videos]
    if not candidates:
        raise MircapsError(f"{file.path} labels frames, but there is no video and no folder of numbered images.")

    def fit(candidate: tuple[str, bool, bool]) -> tuple[int, bool, bool]:
        path, is_named, is_folder = candidate
        return len(posixpath.commonpath([path, file.directory])), is_named, is_folder

    best, *others = sorted(candidates, key=fit, reverse=True)
    if others and fit(others[0]) == fit(best):
        raise MircapsError(
            f"{file.path} could label {best[0] or 'the images'} or {others[0][0]}. Put it in a folder with its clip."
        )
    return best[0]


def _numbered_frames(frames: Sequence[Member], tracks: Tracks, report: Report) -> list[LabelledImage]:
    numbered = sorted((int(found[0]), at) for at, each in enumerate(frames) if (found := _NUMBER.search(each.stem)))
    if len({number for number, _ in numbered}) < len(numbered):
        raise MircapsError(
            f"{tracks.file.path} labels frames by number, and images such as {frames[0].path} share their numbers. "
            "Give each clip a folder of its own."
        )
    # MOT's frames are named from 1, unless they came from CVAT's frame_000000.
    first = int(tracks.format == "mot" and numbered[0][0] > 0)
    numbers = [number - first for number, _ in numbered]
    _count_unused(tracks, numbers, (), report)
    clip = re.sub(r"(^|/)(img1|images)$", "", frames[0].directory) or tracks.video_name or frames[0].directory
    return [
        LabelledImage(frames[at], boxes, declared_size=tracks.size, metadata={"clip": clip, "frame": number})
        for (_, at), number, boxes in zip(numbered, numbers, tracks.boxes_in(numbers), strict=True)
    ]


def _video_frames(
    video: Member, tracks: Tracks | None, options: ReadOptions, advance: Advance, report: Report
) -> list[LabelledImage]:
    choice = (
        FrameChoice(options.fps, tracks.frames, tracks.frames_showing_all()) if tracks else FrameChoice(options.fps)
    )
    try:
        found, files = extract(video, choice, options.workspace.images, options.workspace.stored, advance)
    except Unreadable as error:
        report.add("video dropped: unreadable", video.path, str(error))
        return []
    if found.damage:
        report.add("video read in part: it is damaged or cut short", video.path, found.damage)
    numbers = [frame.number for frame in found.frames]
    images = [
        LabelledImage(file, metadata={"clip": video.path, "frame": frame.number, "time": frame.time})
        for frame, file in zip(found.frames, files, strict=True)
    ]
    if tracks:
        _count_unused(tracks, numbers, range(found.length), report)
        for image, boxes in zip(images, tracks.boxes_in(numbers), strict=True):
            image.boxes, image.declared_size = boxes, tracks.size
    return images


def _count_unused(tracks: Tracks, kept: Iterable[int], existing: range | tuple[()], report: Report) -> None:
    for frame in sorted(tracks.boxes.keys() - set(kept)):
        report.add(NOT_KEPT if frame in existing else MISSING_IMAGE, f"frame {frame}", tracks.file.path)
