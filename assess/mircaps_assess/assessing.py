"""`mircaps assess`: the paper's quality section, redone on any build."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Unpack

import numpy as np
import pyarrow as pa

from mircaps_assess.clip import ClipModel, ClipUnavailable, find_model
from mircaps_assess.clip.stage import ClipResult, ClipStep, PairQueue, score_pairs
from mircaps_assess.pixels.stage import measure
from mircaps_assess.report import REPORT, paper
from mircaps_assess.report.outputs import CLIP_SCORES, copy_outputs, refuse_foreign_files, write_outputs
from mircaps_assess.report.summary import Assessed
from mircaps_assess.statistics.against import check_against, list_images
from mircaps_assess.statistics.duplicates import duplicates_of
from mircaps_assess.statistics.figures import Evidence, choose, figures_of, worst_images
from mircaps_assess.statistics.tallies import BOX_SIZES, SourceTally, total, unlabelled
from mircaps_build.executors import Executor, open_executor
from mircaps_build.runs.storage import shared_paths
from mircaps_core.arguments import File, FilterKeywords, with_keywords
from mircaps_core.assessment import ASSESSMENT_VERSION, MOST_LISTED, Assessment, Sample, assessment_dir, rows_described
from mircaps_core.chosen import Filters
from mircaps_core.columns import Mask, is_in, joined, numbers, release_memory
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.chunks import Chunk
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.files import PARTIAL, drafted
from mircaps_core.folder.in_use import chunks_in_use, shown_images
from mircaps_core.folder.locks import locked, locked_output
from mircaps_core.folder.store import Folder, Root
from mircaps_core.printable import counted
from mircaps_core.progress import progress


@with_keywords
def assess(
    root: Root = None,
    *,
    sample: int | None = None,
    seed: int = 0,
    against: File | None = None,
    quality: bool = True,
    clip: bool = True,
    clip_model: str | None = None,
    device: str | None = None,
    ray: str | None = None,
    out: File | None = None,
    **filters: Unpack[FilterKeywords],
) -> Assessed:
    """Measure the dataset, and write a report and its figures to `assessment/` in the folder.

    Results are cached per image and per caption, so a second run, or one after a kill, does only what is new.

    Args:
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        sample: Open only this many images, drawn at random, and give 95% intervals for what they show.
        seed: Chooses the sample.
        against: A folder of the user's own images, to be checked for near-duplicates in the dataset.
        quality: Compute NIQE, BRISQUE and PIQE.
        clip: Compute CLIPScore. If the `assess` extra or the default model cannot be had, `left_out` says so.
        clip_model: The Hub id or folder of a CLIP model. One that is named must load.
        device: Where CLIP runs: `cuda`, `cuda:N`, `mps` or `cpu`; by default on every GPU.
        ray: The address of a Ray cluster that measures the images and runs CLIP: `auto`, or `HOST:PORT`.
        out: A folder that gets the report and its files too. For a read-only dataset it also holds the cache.
    """
    check_number("--sample", sample, least=2)
    out_dir = Path(out).expanduser().resolve() if out is not None else None
    if out_dir and (taken := next(filter(Path.is_file, (out_dir, *out_dir.parents)), None)):
        raise MircapsError(f"{taken} is a file, and --out takes a folder for the report and its files. Give a folder.")
    if out_dir:
        refuse_foreign_files(out_dir, against=against is not None, clip=clip)
    if clip_model and not clip:
        raise MircapsError("--clip-model and --no-clip contradict each other. Leave one out.")
    folder = open_folder(root)
    wanted = Filters(root, **filters)
    selection = wanted.open_tables(folder) if wanted.keywords else None
    images, spans = _images(folder, selection)
    own_dir = Path(against).expanduser().resolve() if against is not None else None
    own_paths = list_images(own_dir, skip=folder.root) if own_dir else []
    left_out = {} if quality else {"quality": "NIQE, BRISQUE and PIQE were switched off with --no-quality."}
    model = _find_model(clip, clip_model, left_out)
    sampled = Sample(sample, seed) if sample is not None and sample < len(images) else None
    chosen = choose(images["image_id"], sampled.size, seed) if sampled else np.ones(len(images), bool)

    with open_executor(ray, device) as executor, _workplace(folder, out_dir) as home:
        cache_dir = home / "cache"
        duplicates = duplicates_of(folder, images, _images(folder, None)[0] if selection else images)
        own = check_against(folder, images, own_dir, own_paths, cache_dir) if own_dir else None
        release_memory()
        measures, damage = measure(images, chosen, cache_dir, executor, shared_paths(folder, spans), quality=quality)
        damaged = np.isin(np.arange(len(images)), list(damage))
        with tempfile.TemporaryFile(dir=home) as pairs:
            queue = PairQueue(pairs) if model else None
            tallies = {}
            for name, rows in spans.items():
                chunks = selection.chunks(name) if selection else chunks_in_use(folder, name)
                tallies[name] = _tally(folder, name, chunks, rows, queue, chosen & ~damaged)
                tallies[name].add_grounded(folder, name, selection)
                if queue and selection and selection.caption_set:
                    # The crops of a set that is not in use are cut when its region rows are first read.
                    for part in selection.parts(["image_id"], name):
                        selection.beside(part, "region", [])
            release_memory()
            scored = None
            if queue and model:
                step, shared = ClipStep(model, device), shared_paths(folder, spans, model.name)
                scored = _score(queue, step, executor, shared, home, left_out, required=bool(clip_model))

        width, height = (numbers(images[side]) for side in ("width", "height"))
        measures = {"width": width, "height": height, "aspect_ratio": width / height, **measures}
        evidence = Evidence(measures, chosen, damaged, scored.pairs if scored else None)
        everything = total(tallies.values())
        overall = figures_of(everything, evidence, slice(0, len(images)))
        assessment = Assessment(
            version=ASSESSMENT_VERSION,
            rows=rows_described(folder),
            sample=sampled,
            selection=wanted.options(f"({counted(len(wanted.ids or ()), 'id')})"),
            overall=overall,
            sources={name: figures_of(tallies[name], evidence, rows) for name, rows in spans.items()},
            unlabelled={name: unlabelled(folder, name, tallies[name]) for name in spans},
            box_sizes_by_category={
                category: {size: everything.boxes[category, size] for size in BOX_SIZES}
                for category in overall.categories
            },
            corrupted={images["image_id"][at].as_py(): damage[at] for at in sorted(damage)[:MOST_LISTED]},
            clip_model=model.public_name if model and scored else None,
            worst_pairs=scored.worst if scored else {},
            clip_cut_captions=scored.cut if scored else {},
            duplicates=duplicates.figures,
            against=own,
            left_out=left_out,
            paper=paper.published_figures(),
            worst_images=worst_images(images["image_id"], measures),
        )
        write_outputs(folder, home, assessment, images, measures, damage, duplicates, own_dir)
        if out_dir and out_dir != home:
            with locked_output(out_dir):
                copy_outputs(home, out_dir)
    return Assessed(assessment, (out_dir or home) / REPORT)


def _images(folder: Folder, selection: Filters | None) -> tuple[pa.Table, dict[str, slice]]:
    """The chosen images, and the rows that each source has among them."""
    tables, spans, start = [], {}, 0
    for source in sorted(selection.source_names if selection else folder.manifest.sources):
        images = shown_images(folder, source, ["image_id", "split", "sha256", "width", "height", "file_name"])
        if selection:
            images = images.filter(is_in(images["image_id"], selection.ids_in(source)[0]))
        paths = joined(f"{folder.images_dir(source)}/", images["file_name"])
        images = images.drop_columns("file_name").append_column("path", paths)
        tables.append(images.add_column(1, "source", pa.repeat(source, len(images))))
        spans[source] = slice(start, start := start + len(images))
    if not start:
        raise MircapsError(f"{folder.root} has no images to assess. Run `mircaps demo`, `fetch` or `add` first.")
    return pa.concat_tables(tables), spans


def _find_model(wanted: bool, name: str | None, left_out: dict[str, str]) -> ClipModel | None:
    if not wanted:
        left_out["clip_score"] = "CLIPScore was switched off with --no-clip."
        return None
    try:
        return find_model(name)
    except ClipUnavailable as error:
        if name:
            raise
        left_out["clip_score"] = f"CLIPScore and the worst pairs were left out. {error}"
        return None


@contextmanager
def _workplace(folder: Folder, out_dir: Path | None) -> Iterator[Path]:
    """Where results and the cache go. Its lock shuts out only other assessments: the dataset is just read."""
    home = assessment_dir(folder)
    if out_dir:
        out_dir.mkdir(parents=True, exist_ok=True)
    if not os.access(home if home.exists() else folder.root, os.W_OK):
        if out_dir is None:
            raise MircapsError(f"{folder.root} is read-only. Give --out DIR for the report and the cache.")
        home = out_dir
    (home / "cache").mkdir(parents=True, exist_ok=True)
    with locked(home / "cache" / ".lock", f"writing an assessment to {home}"), drafted(home / (CLIP_SCORES + PARTIAL)):
        yield home


def _tally(
    folder: Folder, source: str, chunks: Iterable[Chunk], rows: slice, queue: PairQueue | None, to_score: Mask
) -> SourceTally:
    tally, start = SourceTally(), rows.start
    with progress(f"{source}: counting", rows.stop - rows.start) as advance:
        for chunk in chunks:
            tally.add_chunk(chunk)
            if queue:
                queue.add(folder, source, chunk, start, to_score[start : start + len(chunk.images)])
            start += len(chunk.images)
            advance(len(chunk.images))
    return tally


def _score(
    queue: PairQueue,
    step: ClipStep,
    executor: Executor,
    shared: list[Path],
    home: Path,
    left_out: dict[str, str],
    *,
    required: bool,
) -> ClipResult | None:
    if not queue.count:
        left_out["clip_score"] = "There is no CLIPScore, since none of the images measured has a caption."
        return None
    try:
        result = score_pairs(queue, step, executor, shared, home / "cache", home / (CLIP_SCORES + PARTIAL))
    except ClipUnavailable as error:
        if required:
            raise
        left_out["clip_score"] = f"CLIPScore and the worst pairs were left out. {error}"
        return None
    if result.unscored:
        left_out["clip_pairs"] = (
            f"There is no CLIPScore for {counted(result.unscored, 'caption')} whose crop cannot be read. "
            "Run: mircaps verify --repair"
        )
    return result
