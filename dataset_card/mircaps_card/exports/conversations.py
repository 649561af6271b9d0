"""LLaVA, Qwen-VL and InternVL: a question and its answer for each caption, and how each model writes a box."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import groupby, repeat
from operator import attrgetter
from typing import Any, Protocol

import msgspec
import pyarrow as pa

from mircaps_card.exports.images import Images
from mircaps_card.exports.job import ExportJob, Options, as_text
from mircaps_core.chosen import AMBIGUOUS, Part
from mircaps_core.columns import is_in, lists, offsets_of, owners_of, texts, whole
from mircaps_core.conversations import prompt_for
from mircaps_core.folder.files import as_json
from mircaps_core.schemas import GROUNDED
from mircaps_core.text.linking import SceneObject
from mircaps_core.text.referring import referring_expressions

Corners = list[int]
Frame = tuple[int, int]

_QWEN_PATCH = 28
_GROUNDED_PROMPT = "Describe the image in detail, and give the boxes of the objects that you name."


class Dialect(Protocol):
    def corners(self, bbox: Sequence[float], frame: Frame) -> Corners: ...

    def about_box(self, prompt: str, corners: Corners) -> str: ...

    def ask_for_boxes(self, categories: Sequence[str]) -> str: ...

    def ask_where(self, description: str) -> str: ...

    def answer(self, named: Sequence[tuple[str, Corners]]) -> str: ...


class Qwen:
    def __init__(self, options: Options) -> None:
        self._options = options

    def corners(self, bbox: Sequence[float], frame: Frame) -> Corners:
        if self._options.qwen_version == "3":
            return _scaled(bbox, frame, (1000, 1000))
        return _scaled(bbox, frame, qwen_size(frame, self._options.min_pixels, self._options.max_pixels))

    def about_box(self, prompt: str, corners: Corners) -> str:
        return f'{{"bbox_2d": {corners}}}\n{prompt}'

    def ask_for_boxes(self, categories: Sequence[str]) -> str:
        return f"Locate every instance of these categories: {', '.join(categories)}. Give the boxes as JSON."

    def ask_where(self, description: str) -> str:
        return f"Locate what this sentence describes, and give its box as JSON: {description}"

    def answer(self, named: Sequence[tuple[str, Corners]]) -> str:
        return json.dumps([{"bbox_2d": corners, "label": name} for name, corners in named], ensure_ascii=False)


class InternVl:
    def corners(self, bbox: Sequence[float], frame: Frame) -> Corners:
        return _scaled(bbox, frame, (1000, 1000))

    def about_box(self, prompt: str, corners: Corners) -> str:
        return f"<box>{[corners]}</box>\n{prompt}"

    def ask_for_boxes(self, categories: Sequence[str]) -> str:
        return f"Please detect and label all objects of these categories: {', '.join(categories)}."

    def ask_where(self, description: str) -> str:
        ask = "Please provide the bounding box coordinate of the region this sentence describes"
        return f"{ask}: <ref>{description}</ref>"

    def answer(self, named: Sequence[tuple[str, Corners]]) -> str:
        by_name: dict[str, list[Corners]] = {}
        for name, corners in named:
            by_name.setdefault(name, []).append(corners)
        return "\n".join(f"<ref>{name}</ref><box>{boxes}</box>" for name, boxes in by_name.items()) or "There are none."


@lru_cache(1024)
def qwen_size(frame: Frame, min_pixels: int, max_pixels: int) -> Frame:
    """The width and height at which Qwen2.5-VL sees an image: whole patches, within the pixel budget."""
    patches = [round(side / _QWEN_PATCH) for side in frame]
    pixels, area = patches[0] * patches[1] * _QWEN_PATCH**2, frame[0] * frame[1]
    if pixels > max_pixels:
        patches = [max(1, math.floor(side / math.sqrt(area / max_pixels) / _QWEN_PATCH)) for side in frame]
    elif pixels < min_pixels:
        patches = [math.ceil(side * math.sqrt(min_pixels / area) / _QWEN_PATCH) for side in frame]
    return patches[0] * _QWEN_PATCH, patches[1] * _QWEN_PATCH


def _scaled(bbox: Sequence[float], frame: Frame, size: Frame) -> Corners:
    x, y, width, height = bbox
    (wide, high), (across, down) = frame, size
    return [
        round(x / wide * across),
        round(y / high * down),
        round((x + width) / wide * across),
        round((y + height) / high * down),
    ]


# Millions are made, so none is a dict or is tracked by the garbage collector.
class _Exchange(msgspec.Struct, gc=False):
    image_id: str
    question: str
    answer: str
    crop: str = ""  # shown in place of the image


class _Turn(msgspec.Struct, gc=False):
    speaker: str = msgspec.field(name="from")
    value: str


class _Conversation(msgspec.Struct, gc=False, omit_defaults=True, kw_only=True):
    id: str
    image: str
    width: int | None = None
    height: int | None = None
    conversations: tuple[_Turn, _Turn]


def write_llava(job: ExportJob) -> None:
    _write(job, None, "json")


def write_qwen(job: ExportJob) -> None:
    _write(job, Qwen(job.options), "json")
    options = job.options
    if options.qwen_version == "2.5" and set(options.tasks) - {"image", "dense"}:
        job.notes.append(
            "Boxes are in pixels of the image as Qwen2.5-VL resizes it. Train with "
            f"min_pixels={options.min_pixels} and max_pixels={options.max_pixels}, or export again with yours."
        )


def write_internvl(job: ExportJob) -> None:
    _write(job, InternVl(), "jsonl")
    if length := sum(by_split["train"] for what, by_split in job.written.items() if what != "images"):
        entry = {"root": f"{job.given_path}/", "annotation": f"{job.given_path}/train.jsonl", "length": length}
        meta = {"mircaps": entry | {"data_augment": False, "repeat_time": 1}}
        job.out.write("meta.json", as_json(meta))
        if not job.given_path.is_absolute():
            job.notes.append("The two paths in meta.json start from this directory. To train in another, edit them.")


def _write(job: ExportJob, dialect: Dialect | None, suffix: str) -> None:
    with job.json_files() as files:
        for part in job.parts(["captions", "caption_info"]):
            split, asked = part.shard.split, _Questions(job, part)
            exchanges = {task: list(asked.about(task, dialect)) for task in job.options.tasks}
            used = texts(list({each.image_id for own in exchanges.values() for each in own if not each.crop}))
            shown = part._replace(rows=part.rows.filter(is_in(part.rows["image_id"], used)))
            names = job.put_images(shown) if len(shown.rows) else []
            paths = dict(zip(shown.rows["image_id"].to_pylist(), (f"images/{split}/{n}" for n in names), strict=True))
            frames = asked.frames if isinstance(dialect, InternVl) else {}
            for task, own in exchanges.items():
                files.add(f"{split}.{suffix}", list(_records(task, own, paths, frames)))
                job.tally(task, split, len(own))


def _records(
    task: str, exchanges: list[_Exchange], paths: dict[str, str], frames: dict[str, Frame]
) -> Iterator[_Conversation]:
    for image_id, own in groupby(exchanges, attrgetter("image_id")):
        (width, height), path = frames.get(image_id, (None, None)), paths.get(image_id, "")
        for number, each in enumerate(own):
            turns = _Turn("human", f"<image>\n{each.question}"), _Turn("gpt", each.answer)
            name = f"{image_id}:{task}:{number}"
            yield _Conversation(id=name, image=each.crop or path, width=width, height=height, conversations=turns)


class _Questions:
    def __init__(self, job: ExportJob, part: Part) -> None:
        self._job, self._part = job, part
        ids, widths, heights = (part.rows[name].to_pylist() for name in ("image_id", "width", "height"))
        self.frames: dict[str, Frame] = dict(zip(ids, zip(widths, heights, strict=True), strict=True))

    def about(self, task: str, dialect: Dialect | None) -> Iterator[_Exchange]:
        if task in ("image", "dense"):
            return self._images() if task == "image" else self._dense()
        if dialect is None:
            return self._crops()
        ask = {"region": self._regions, "boxes": self._boxes, "referring": self._referring, "grounded": self._grounded}
        return ask[task](dialect)

    def _images(self) -> Iterator[_Exchange]:
        for row in _with_aspects(self._part.rows.select(["image_id", "captions", "caption_info"])):
            for prompt, caption in _asked_for(row, "image"):
                yield _Exchange(row["image_id"], prompt, caption)

    def _dense(self) -> Iterator[_Exchange]:
        for row in self._job.chosen.beside(self._part, GROUNDED.name, ["caption"]).to_pylist():
            yield _Exchange(row["image_id"], prompt_for(GROUNDED.name), as_text(row["caption"]))

    def _crops(self) -> Iterator[_Exchange]:
        """LLaVA has no way to write a box that holds under every preprocessing, so it is shown the crop."""
        job, within = self._job, f"crops/{self._part.shard.split}/{self._part.source}"
        if rows := self._chosen_regions:
            paths, stems = [row["image"]["path"] for row in rows], [row["region_id"][-16:] for row in rows]
            names = Images(job.counts, link=job.options.link).put(paths, job.out.directory(within), stems)
            job.image_ids.append(texts([row["image_id"] for row in rows]))
            for row, name in zip(rows, names, strict=True):
                for prompt, caption in _asked_for(row, "region"):
                    yield _Exchange(row["image_id"], prompt, caption, f"{within}/{name}")

    def _regions(self, dialect: Dialect) -> Iterator[_Exchange]:
        for row in self._chosen_regions:
            corners = dialect.corners(row["bbox"], self.frames[row["image_id"]])
            for prompt, caption in _asked_for(row, "region by box"):
                yield _Exchange(row["image_id"], dialect.about_box(prompt, corners), caption)

    def _referring(self, dialect: Dialect) -> Iterator[_Exchange]:
        captions = {row["region_id"]: row["captions"] for row in self._all_regions}
        expressions: dict[str, str | None] = {}
        for row in self._job.chosen.beside(self._part, "image", ["objects"]).to_pylist():
            ids, categories, boxes = (row["objects"][name] for name in ("region_id", "category", "bbox"))
            own = (captions.get(region_id, ()) for region_id in ids)
            expressions |= referring_expressions(list(map(SceneObject, ids, categories, boxes, own)))
        for row in self._chosen_regions:
            if not (expression := expressions[row["region_id"]]):
                self._job.counts[AMBIGUOUS] += 1
                continue
            image_id, description = row["image_id"], as_text(expression)
            corners = dialect.corners(row["bbox"], self.frames[image_id])
            yield _Exchange(image_id, dialect.ask_where(description), dialect.answer([(description, corners)]))

    def _boxes(self, dialect: Dialect) -> Iterator[_Exchange]:
        """Only what the source labels is asked for, so that no answer leaves out an object that is there."""
        job, part = self._job, self._part
        boxes, ids = job.boxes(part), list(self.frames)
        found: list[list[tuple[str, Corners]]] = [[] for _ in ids]
        for at, name, bbox in zip(boxes.owner.tolist(), boxes.category.to_pylist(), boxes.bbox.tolist(), strict=True):
            found[at].append((name, dialect.corners(bbox, self.frames[ids[at]])))
        wanted = job.chosen.categories if job.options.only_categories else None
        label_sets = part.rows["labelled_categories"].to_pylist()
        for image_id, is_labelled, own, labelled in zip(ids, job.labelled(part), found, label_sets, strict=True):
            names = {name for name in labelled if not wanted or name in wanted} | {name for name, _ in own}
            if is_labelled and names:
                answer = dialect.answer([(as_text(name), corners) for name, corners in own])
                yield _Exchange(image_id, dialect.ask_for_boxes(sorted(map(as_text, names))), answer)

    def _grounded(self, dialect: Dialect) -> Iterator[_Exchange]:
        for row in self._job.chosen.beside(self._part, GROUNDED.name, ["caption", "spans", "objects"]).to_pylist():
            caption, spans, frame = as_text(row["caption"]), row["spans"], self.frames[row["image_id"]]
            bbox = dict(zip(row["objects"]["region_id"], row["objects"]["bbox"], strict=True))
            pieces, done = [], 0
            for start, end, ids in zip(spans["start"], spans["end"], spans["region_ids"], strict=True):
                named = [(caption[start:end], dialect.corners(bbox[region_id], frame)) for region_id in ids]
                pieces += [caption[done:start], dialect.answer(named)]
                done = end
            yield _Exchange(row["image_id"], _GROUNDED_PROMPT, "".join([*pieces, caption[done:]]))

    @cached_property
    def _all_regions(self) -> list[dict[str, Any]]:
        columns = ["image", "region_id", "bbox", "category", "captions", "caption_info"]
        return _with_aspects(self._job.chosen.beside(self._part, "region", columns))

    @property
    def _chosen_regions(self) -> list[dict[str, Any]]:
        wanted = self._job.chosen.categories
        return [row for row in self._all_regions if wanted is None or row["category"] in wanted]


def _with_aspects(rows: pa.Table) -> list[dict[str, Any]]:
    """The rows, with `aspects` in place of all that `caption_info` holds."""
    info = whole(rows["caption_info"])
    aspects = lists(offsets_of(owners_of(info), len(rows)), info.flatten().field("aspect"))
    return list(rows.drop_columns("caption_info").append_column("aspects", aspects).to_pylist())


def _asked_for(row: dict[str, Any], subject: str) -> Iterator[tuple[str, str]]:
    return zip(map(prompt_for, repeat(subject), row["aspects"]), map(as_text, row["captions"]), strict=True)
