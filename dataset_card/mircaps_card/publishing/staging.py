"""A directory that is exactly the repository of one version."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_card.card.chart import category_chart
from mircaps_card.card.croissant import croissant
from mircaps_card.card.readme import readme
from mircaps_card.publishing import check
from mircaps_card.publishing.clearance import RESTRICTIONS, Clearance
from mircaps_card.publishing.plan import GROUPS_PER_SHARD, ShardPlan, plan_source
from mircaps_card.publishing.release import describe, published_exclusions
from mircaps_card.publishing.shards import write_shard
from mircaps_card.publishing.tally import Tally
from mircaps_core.assessment import read_assessment
from mircaps_core.columns import texts
from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import PARTIAL, as_json, replace_file
from mircaps_core.folder.store import digest
from mircaps_core.parallel import in_parallel
from mircaps_core.progress import format_bytes
from mircaps_core.published import EXCLUDED_FILE, PUBLISHED, RELEASE_FILE, Gate, Release
from mircaps_core.report import Report

_SCRUBBED = "row scrubbed: a local path or withheld data was cut from its text"


@dataclass(frozen=True)
class Staging:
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
