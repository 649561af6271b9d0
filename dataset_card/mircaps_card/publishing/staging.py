"""A directory that is exactly the repository of one version, and what changed since the last."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_card.card.croissant import croissant
from mircaps_card.card.facts import Tally
from mircaps_card.card.markup import category_chart
from mircaps_card.card.readme import readme
from mircaps_card.publishing import check
from mircaps_card.publishing.check import CheckedShards
from mircaps_card.publishing.clearance import Clearance
from mircaps_card.publishing.plan import GROUPS_PER_SHARD, ShardPlan, plan_source
from mircaps_card.publishing.shards import WrittenShard, write_shard
from mircaps_core.assessment import read_assessment
from mircaps_core.catalogue import CATALOGUE
from mircaps_core.columns import is_in, texts, with_column
from mircaps_core.errors import MircapsError
from mircaps_core.folder.exclusions import excluded
from mircaps_core.folder.files import PARTIAL, as_json, replace_file
from mircaps_core.folder.restrictions import under_both_hashes
from mircaps_core.folder.store import digest
from mircaps_core.parallel import in_parallel
from mircaps_core.printable import counted
from mircaps_core.progress import format_bytes
from mircaps_core.published import (
    COUNTS,
    EXCLUDED_FILE,
    PUBLISHED,
    RELEASE_FILE,
    RELEASE_FORMAT,
    RESTRICTIONS,
    Exclusion,
    Gate,
    Notes,
    PublishedSource,
    Release,
    count_name,
    version_numbers,
)
from mircaps_core.report import Report

_SHORTENED = "text left out of a restricted row: it holds an image, a mask or a withheld box"
_STRIPPED = "image published without its metadata, such as EXIF"
# Until `release.json` is written, this shows the directory to be ours.
_UNFINISHED = RELEASE_FILE + PARTIAL


class Heading(NamedTuple):
    """What the publisher says of a version."""

    repo: str
    version: str
    gated: Gate | None
    title: str
    description: str


@dataclass(frozen=True)
class StagedVersion:
    clearance: Clearance
    directory: Path
    shard_bytes: int
    report: Report
    # Where finished shards are noted, so that a rerun keeps them.
    marks: Path | None = None

    def stage(self, heading: Heading, last: Release | None) -> Release:
        """Write and check the shards, then describe what was checked. If the check fails, no file is left."""
        self._make_way()
        wanted = {path for source in self.clearance.sources for path in self._write_source(source)}
        for path in set(check.staged_paths(self.directory)) - wanted - {_UNFINISHED}:
            (self.directory / path).unlink()
        try:
            checked = check.check_shards(self.directory, self.clearance)
            if lost := wanted - checked.files.keys():
                raise check.Unfit(min(lost), "was deleted meanwhile")
            release = describe(heading, self.clearance, checked, last)
            total = Tally.of(checked.tallies.values())
            # Its figures are of whole sources.
            assessment = None if self.clearance.chosen else read_assessment(self.clearance.folder)
            documents = {
                RELEASE_FILE: as_json(release),
                EXCLUDED_FILE: as_json(published_exclusions(self.clearance)),
                check.CROISSANT_FILE: as_json(croissant(release, total)),
                check.CHART_FILE: category_chart(total["categories"]).encode(),
                check.CARD_FILE: readme(release, total, assessment).encode(),
            }
            for name, content in documents.items():
                replace_file(self.directory / name, [content])
        except check.Unfit:
            for path in check.staged_paths(self.directory):
                (self.directory / path).unlink()
            raise
        return release

    def _make_way(self) -> None:
        """Refuse a directory with others' files. Delete an earlier card, which would vouch for unchecked shards."""
        paths = check.staged_paths(self.directory)
        documents = check.DOCUMENTS if RELEASE_FILE in {path.removesuffix(PARTIAL) for path in paths} else ()
        for path in paths:
            if (name := path.removesuffix(PARTIAL)) not in documents and not check.SHARD_PATH.fullmatch(name):
                raise MircapsError(
                    f"{self.directory} holds {path}, which mircaps did not stage, so it was left alone. "
                    "Give --out a new or empty folder."
                )
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / _UNFINISHED).write_bytes(as_json({"mircaps_release_format": RELEASE_FORMAT}))
        for name in {name + ending for name in check.DOCUMENTS for ending in (PARTIAL, "")} - {_UNFINISHED}:
            (self.directory / name).unlink(missing_ok=True)

    def _write_source(self, source: str) -> list[str]:
        images = self.clearance.images(source)
        plans = plan_source(self.clearance, source, images, self.shard_bytes, self.report)
        planned = images.take(np.unique(np.concatenate([np.empty(0, int), *(plan.images for plan in plans)])))
        for restriction, meaning in RESTRICTIONS.items():
            ids = planned["image_id"].filter(pc.equal(planned["restriction"], restriction))
            self.report.add_all(f"image published without pixels: {meaning}", ids)
        self._require_space(source, plans)
        # Large ones first, so that no core is left alone with one at the end.
        plans.sort(key=lambda plan: -plan.weight)
        images, stripped = images.append_column("public_sha256", images["sha256"]), dict[str, str]()
        for what, own in check.images_first(plans, lambda plan: plan.config):
            for written in in_parallel(partial(self._write_shard, source, images), own, f"{source}: writing {what}"):
                self.report.add_all(_SHORTENED, texts(written.shortened))
                stripped |= written.stripped
            changed = texts([stripped.get(image_id) for image_id in images["image_id"].to_pylist()])
            images = with_column(images, "public_sha256", pc.coalesce(changed, images["sha256"]))
        self.report.add_all(_STRIPPED, texts(sorted(stripped)))
        return [plan.path for plan in plans]

    def _write_shard(self, source: str, images: pa.Table, plan: ShardPlan) -> WrittenShard:
        target, folder = self.directory / plan.path, self.clearance.folder
        write = partial(write_shard, folder, source, images, plan, target, self.shard_bytes // GROUPS_PER_SHARD)
        if self.marks is None:
            return write()
        terms = [images[name].take(plan.images).to_pylist() for name in ("restriction", "boxless", "public_sha256")]
        files = [shard.digest for shard in plan.files]
        recipe = digest(plan.path, files, plan.rows.tolist(), plan.groups, terms, str(PUBLISHED[plan.config]))

        def mark() -> Path:
            status = target.stat()
            return Path(self.marks or "", digest(recipe, status.st_size, status.st_mtime_ns))

        if not (target.is_file() and mark().is_file()):
            written = write()
            replace_file(mark(), [msgspec.json.encode(written)])
        return msgspec.json.decode(mark().read_bytes(), type=WrittenShard)

    def _require_space(self, source: str, plans: list[ShardPlan]) -> None:
        needed = sum(int(plan.sizes.sum()) for plan in plans if not (self.directory / plan.path).exists())
        if needed > (free := shutil.disk_usage(self.directory).free):
            raise MircapsError(
                f"Staging {source} needs {format_bytes(needed)} in {self.directory}, but {format_bytes(free)} are "
                "free. Free some space, or stage on another disk with --out DIR."
            )


def plain_version(version: str) -> str:
    if not version_numbers(version):
        raise MircapsError(f"{version!r} is no version. Give three numbers, as in --version 1.0.0.")
    return version.removeprefix("v")


def published_exclusions(clearance: Clearance) -> list[Exclusion]:
    """The takedown list without fingerprints, and without the file names of the user's unpublished sources."""
    public = {*CATALOGUE, *clearance.sources}
    entries = [
        Exclusion(row["image_id"] if (row["image_id"] or "").partition("/")[0] in public else None, row["sha256"])
        for row in excluded(clearance.folder).select(["image_id", "sha256"]).to_pylist()
    ]
    entries = under_both_hashes(clearance.folder, [each for each in entries if each.image_id or each.sha256])
    return sorted(set(entries), key=lambda entry: (entry.image_id or "", entry.sha256 or ""))


def describe(heading: Heading, clearance: Clearance, checked: CheckedShards, last: Release | None) -> Release:
    folder, sources = clearance.folder, {}
    grounded = [pc.unique(folder.read(part, ["sha256"])[0]) for part in folder.manifest.grounding.files]
    for name, tally in checked.tallies.items():
        entry, images = folder.source(name), folder.table(name, "images", ["sha256", "hidden_bottom"])
        sources[name] = PublishedSource(
            kind="paper" if entry.kind == "paper" else "user",
            domain=entry.domain,
            # What all its images hide: a copy of another source's image may hide more.
            hidden_bottom=pc.min(images["hidden_bottom"]).as_py(),
            counts={what: tally["counts"][what] for what in COUNTS},
            licences=dict(sorted(tally["licences"].items())),
            grounded=any(is_in(results, images["sha256"]).any() for results in grounded),
            source_masks="source" in tally["mask origins"],
        )
    configs = {file.config for file in checked.files.values()}
    release = Release(
        mircaps_release_format=RELEASE_FORMAT,
        **heading._asdict(),
        date=datetime.now(UTC).date().isoformat(),
        sources=sources,
        columns={config: schema.names for config, schema in PUBLISHED.items() if config in configs},
        excluded=len(published_exclusions(clearance)),
        history=[],
        files=checked.files,
        twins=sorted({sha256 for tally in checked.tallies.values() for sha256 in tally["twins"]}),
    )
    changes = list(_changes(last, release)) or ["No row changed."]
    release.history = [Notes(release.version, release.date, changes), *(last.history if last else ())]
    return release


def _changes(last: Release | None, new: Release) -> Iterator[str]:
    former = last.sources if last else {}
    for name, source in new.sources.items():
        if name not in former:
            counts = {what: _counted(count, what) for what, count in source.counts.items() if count}
            if counts.pop("restricted pictures", None):
                counts["pictures"] += f" ({source.counts['restricted pictures']:,} restricted)"
            yield f"Added `{name}`: {', '.join(counts.values())}."
        elif last and _hashes(last, name) != _hashes(new, name):
            steps = {what: count - former[name].counts.get(what, 0) for what, count in source.counts.items()}
            listed = ", ".join("+" * (step > 0) + _counted(step, what) for what, step in steps.items() if step)
            yield f"Changed `{name}`: {listed or 'its shards differ, with the same counts'}."
    yield from (f"Removed `{name}`." for name in former if name not in new.sources)
    if last is None:
        return
    yield from (f"Added the config `{config}`." for config in new.columns if config not in last.columns)
    for config, columns in last.columns.items():
        if config not in new.columns:
            yield f"Removed the config `{config}`."
            continue
        yield from (f"Added the column `{name}` to `{config}`." for name in new.columns[config] if name not in columns)
        yield from (
            f"Removed the column `{name}` from `{config}`." for name in columns if name not in new.columns[config]
        )
    if new.excluded != last.excluded:
        yield f"The takedown list has {counted(new.excluded, 'entry')} ({new.excluded - last.excluded:+,})."


def _counted(count: int, what: str) -> str:
    return counted(count, count_name(what).replace("boxes", "box").removesuffix("s"))


def _hashes(release: Release, source: str) -> set[str]:
    return {file.sha256 for file in release.files.values() if file.source == source}
