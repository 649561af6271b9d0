"""A directory that is exactly the repository of one version, and what changed since the last."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_card.card.croissant import croissant
from mircaps_card.card.facts import Tally
from mircaps_card.card.readme import category_chart, readme
from mircaps_card.publishing import check
from mircaps_card.publishing.check import CheckedShards
from mircaps_card.publishing.clearance import Clearance
from mircaps_card.publishing.shards import GROUPS_PER_SHARD, ShardPlan, plan_source, write_shard
from mircaps_core.assessment import read_assessment
from mircaps_core.catalogue import CATALOGUE
from mircaps_core.columns import is_in, texts
from mircaps_core.errors import MircapsError
from mircaps_core.folder.exclusions import excluded
from mircaps_core.folder.files import PARTIAL, as_json, replace_file
from mircaps_core.folder.store import digest
from mircaps_core.parallel import in_parallel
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

_SCRUBBED = "row scrubbed: a local path or withheld data was cut from its text"


@dataclass(frozen=True)
class StagedVersion:
    clearance: Clearance
    directory: Path
    shard_bytes: int
    report: Report
    # Where finished shards are noted, so that a rerun keeps them.
    marks: Path | None = None

    def stage(self, repo: str, version: str, gated: Gate | None, last: Release | None) -> Release:
        """Write and check the shards, then describe what was checked. If the check fails, no file is left."""
        self._make_way()
        wanted = {path for source in self.clearance.sources for path in self._write_source(source)}
        for path in set(check.staged_paths(self.directory)) - wanted:
            (self.directory / path).unlink()
        try:
            checked = check.check_shards(self.directory, self.clearance)
            if lost := wanted - checked.files.keys():
                raise check.Unfit(min(lost), "was deleted meanwhile")
            release = describe(repo, version, gated, self.clearance, checked, last)
            total = Tally.of(checked.tallies.values())
            documents = {
                RELEASE_FILE: as_json(release),
                EXCLUDED_FILE: as_json(published_exclusions(self.clearance)),
                check.CROISSANT_FILE: as_json(croissant(release)),
                check.CHART_FILE: category_chart(total["categories"]).encode(),
                check.CARD_FILE: readme(release, total, read_assessment(self.clearance.folder)).encode(),
            }
            for name, content in documents.items():
                replace_file(self.directory / name, [content])
            check.check_documents(self.directory)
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
        # The release file last: it is what shows the others to be ours.
        for name in reversed(check.DOCUMENTS):
            for ending in (PARTIAL, ""):
                (self.directory / (name + ending)).unlink(missing_ok=True)

    def _write_source(self, source: str) -> list[str]:
        images = self.clearance.images(source)
        for restriction, meaning in RESTRICTIONS.items():
            ids = images["image_id"].filter(pc.equal(images["restriction"], restriction))
            self.report.add_all(f"image published without pixels: {meaning}", ids)
        plans = plan_source(self.clearance.folder, source, images, self.shard_bytes, self.report)
        self._require_space(source, plans)
        # Large ones first, so that no core is left alone with one at the end.
        plans.sort(key=lambda plan: -plan.weight)
        write = partial(self._write_shard, source, images)
        for image_ids in in_parallel(write, plans, f"{source}: writing shards"):
            self.report.add_all(_SCRUBBED, texts(image_ids))
        return [plan.path for plan in plans]

    def _write_shard(self, source: str, images: pa.Table, plan: ShardPlan) -> list[str]:
        target, folder = self.directory / plan.path, self.clearance.folder
        write = partial(write_shard, folder, source, images, plan, target, self.shard_bytes // GROUPS_PER_SHARD)
        if self.marks is None:
            return write()
        terms = [images[name].take(plan.images).to_pylist() for name in ("restriction", "boxless")]
        recipe = digest(plan.path, plan.files, plan.rows.tolist(), plan.groups, terms, str(PUBLISHED[plan.config]))

        def mark() -> Path:
            status = target.stat()
            return Path(self.marks or "", digest(recipe, status.st_size, status.st_mtime_ns))

        if not (target.is_file() and mark().is_file()):
            scrubbed = write()
            replace_file(mark(), [msgspec.json.encode(scrubbed)])
        return msgspec.json.decode(mark().read_bytes(), type=list[str])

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
    return sorted(
        {each for each in entries if each.image_id or each.sha256}, key=lambda e: (e.image_id or "", e.sha256 or "")
    )


def describe(
    repo: str, version: str, gated: Gate | None, clearance: Clearance, checked: CheckedShards, last: Release | None
) -> Release:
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
        )
    configs = {file.config for file in checked.files.values()}
    release = Release(
        mircaps_release_format=RELEASE_FORMAT,
        repo=repo,
        version=version,
        date=datetime.now(UTC).date().isoformat(),
        gated=gated,
        sources=sources,
        columns={config: schema.names for config, schema in PUBLISHED.items() if config in configs},
        excluded=len(published_exclusions(clearance)),
        history=[],
        files=checked.files,
        twins=sorted({sha256 for tally in checked.tallies.values() for sha256 in tally["twins"]}),
    )
    changes = list(_changes(last, release)) or ["No row changed."]
    release.history = [Notes(version, release.date, changes), *(last.history if last else ())]
    return release


def _changes(last: Release | None, new: Release) -> Iterator[str]:
    former = last.sources if last else {}
    for name, source in new.sources.items():
        if name not in former:
            counts = {what: f"{count:,} {count_name(what)}" for what, count in source.counts.items() if count}
            if counts.pop("restricted pictures", None):
                counts["pictures"] += f" ({source.counts['restricted pictures']:,} restricted)"
            yield f"Added `{name}`: {', '.join(counts.values())}."
        elif last and _hashes(last, name) != _hashes(new, name):
            steps = {what: count - former[name].counts.get(what, 0) for what, count in source.counts.items()}
            listed = ", ".join(f"{step:+,} {count_name(what)}" for what, step in steps.items() if step)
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
        yield f"The takedown list has {new.excluded:,} entries ({new.excluded - last.excluded:+,})."


def _hashes(release: Release, source: str) -> set[str]:
    return {file.sha256 for file in release.files.values() if file.source == source}
