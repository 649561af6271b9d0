"""`release.json` for the checked shards, with what changed since the last version."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime

import pyarrow.compute as pc

from mircaps_card.publishing.check import Checked
from mircaps_card.publishing.clearance import Clearance
from mircaps_core.catalogue import CATALOGUE
from mircaps_core.columns import is_in
from mircaps_core.errors import MircapsError
from mircaps_core.folder.exclusions import excluded
from mircaps_core.published import PUBLISHED, RELEASE_FORMAT, Exclusion, Gate, Notes, PublishedSource, Release

COUNTS = ("pictures", "restricted pictures", "boxes", "captions", "region captions", "grounded captions")
_VERSION = re.compile(r"v?(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})")


def version_numbers(version: str) -> tuple[int, ...]:
    """`1.2.0` or the tag `v1.2.0` as numbers; nothing for any other name."""
    return tuple(map(int, found.groups())) if (found := _VERSION.fullmatch(version)) else ()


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
    repo: str, version: str, gated: Gate | None, clearance: Clearance, checked: Checked, last: Release | None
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
            counts = {what: f"{count:,} {what}" for what, count in source.counts.items() if count}
            if counts.pop("restricted pictures", None):
                counts["pictures"] += f" ({source.counts['restricted pictures']:,} restricted)"
            yield f"Added `{name}`: {', '.join(counts.values())}."
        elif last and _hashes(last, name) != _hashes(new, name):
            steps = {what: count - former[name].counts.get(what, 0) for what, count in source.counts.items()}
            listed = ", ".join(f"{step:+,} {what}" for what, step in steps.items() if step)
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
