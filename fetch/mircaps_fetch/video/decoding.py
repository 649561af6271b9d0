"""One pass over a video, which holds only a few frames at a time."""

import io
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import av
import numpy as np
import simplejpeg
from av.video.reformatter import VideoReformatter

from mircaps_core.parallel import core_count
from mircaps_core.progress import Advance
from mircaps_fetch.tree import Member, Unreadable
from mircaps_fetch.video.changes import CELLS_ACROSS, Cells, ChangeMeter

MOST_FRAME_PIXELS = 8192 * 8192

# FFmpeg goes by content, and would follow a playlist with a video's name to other files and hosts.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv,asf,ogg,dhav,h264,hevc,m4v,mxf"
_SECONDS_BETWEEN_LOOKS = 0.15
_SECONDS_PER_KEPT_FRAME = 1.0
_QUALITY = 95


class Moment(NamedTuple):
    """A decoded frame, counted from 0, and its seconds from the start."""

    number: int
    time: float
    frame: av.VideoFrame


class Video:
    """`damage` says, after the pass, why frames may be missing."""

    def __init__(self, file: Member, *, stop_at_damage: bool) -> None:
        self.damage, self._stop_at_damage = "", stop_at_damage
        try:
            self._container = av.open(
                file.place if isinstance(file.place, str) else io.BytesIO(file.read()),
                "r",
                container_options={"format_whitelist": _CONTAINERS},
                options={"max_pixels": str(MOST_FRAME_PIXELS)},
            )
        except av.FFmpegError as error:
            raise Unreadable(f"it is no video, or a damaged one ({error.strerror})") from None
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or (codec := stream.cctx) is None:
            self.close()
            raise Unreadable("it has no video track in a known encoding")
        if codec.width * codec.height > MOST_FRAME_PIXELS:
            self.close()
            raise Unreadable(f"its frames have over {MOST_FRAME_PIXELS:,} pixels, the limit")
        codec.options = {"max_pixels": str(MOST_FRAME_PIXELS)}
        codec.thread_type, codec.thread_count = "AUTO", min(core_count() + 1, 16)
        self._stream = stream
        self.pixel_shape = float(stream.sample_aspect_ratio or 1)

    def close(self) -> None:
        self._container.close()

    def moments(self, advance: Advance) -> Iterator[Moment]:
        usual_step = 1 / float(self._stream.guessed_rate or self._stream.average_rate or 25)
        time, before = 0.0, None
        for number, frame in enumerate(self._frames(advance)):
            # Recorders restart their clocks, and a bare stream has none.
            step = frame.time - before if before is not None and frame.time is not None else 0
            time += (step if step > 0 else usual_step) if number else 0
            before = frame.time
            if frame.is_corrupt:
                self.damage = self.damage or f"frame {number} is damaged"
            else:
                yield Moment(number, time, frame)

    def _frames(self, advance: Advance) -> Iterator[av.VideoFrame]:
        packets = 0
        try:
            for packet in self._container.demux(self._stream):
                packets += bool(packet.size)
                advance(packet.size)
                try:
                    yield from self._stream.decode(packet)
                except av.FFmpegError as error:
                    self.damage = self.damage or f"near frame {packets}: {error.strerror}"
                    if self._stop_at_damage:
                        return
        except av.FFmpegError as error:
            self.damage = self.damage or f"after frame {packets}: {error.strerror}"
        # AVI counts the frames that a recorder left out, too.
        if packets < self._stream.frames and self._container.format.name != "avi":
            self.damage = self.damage or f"it ends after {packets:,} of {self._stream.frames:,} frames"


def evenly(moments: Iterable[Moment], fps: float) -> Iterator[Moment]:
    due = 0
    for moment in moments:
        # Containers round their times to a millisecond.
        if (turn := math.floor((moment.time + 0.001) * fps)) >= due:
            due = turn + 1
            yield moment


def where_changed(moments: Iterable[Moment]) -> Iterator[Moment]:
    """The first frame, and of each second in which something changed, the one that shows the most of it."""
    meter, best, looked_at, closes_at, reformatter = None, None, -math.inf, 0.0, VideoReformatter()
    for moment in moments:
        if moment.time - looked_at < _SECONDS_BETWEEN_LOOKS:
            continue
        if meter is None:
            # A stream may change its size on the way.
            scale = min(1, CELLS_ACROSS / max(moment.frame.width, moment.frame.height))
            width, height = (max(2, round(side * scale)) for side in (moment.frame.width, moment.frame.height))
        small = reformatter.reformat(moment.frame, width, height, "yuv444p", interpolation="AREA", threads=1)
        cells: Cells = np.asarray(small.to_ndarray(), np.uint8)
        looked_at = moment.time
        if meter is None:
            meter = ChangeMeter(cells, moment.time)
            yield moment
            continue
        if best and moment.time >= closes_at:
            meter.keep(best[2])
            yield best[1]
            best = None
        if (amount := meter.change(cells, moment.time)) > (best[0] if best else 0):
            closes_at = closes_at if best else moment.time + _SECONDS_PER_KEPT_FRAME
            best = (amount, moment, cells)
    if best:
        yield best[1]


def as_jpeg(frame: av.VideoFrame, pixel_shape: float) -> bytes:
    """As a player shows it: turned and mirrored as the file says. `pixel_shape` is a pixel's width over its height."""
    width = round(frame.width * pixel_shape) if 1 / 4 <= pixel_shape <= 4 else frame.width
    pixels = VideoReformatter().reformat(frame, width, format="rgb24", interpolation="BICUBIC", threads=1).to_ndarray()
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        # A point (x, y) is shown at (ax + cy, bx + dy).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            pixels, a, d = pixels.transpose(1, 0, 2), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels, np.uint8), _QUALITY, "RGB", "420"))
