"""Choosing rows by source, category, domain and licence, without touching an image."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.arguments import one_or_many
from mircaps_core.categories import CATEGORIES, category_of
from mircaps_core.columns import Indices, Mask, is_in, map_distinct, numbers, owners_of, texts, whole
from mircaps_core.errors import MircapsError
from mircaps_core.folder.manifest import Shard
from mircaps_core.folder.readme import WHY_EMPTY
from mircaps_core.folder.store import Folder
from mircaps_core.licences import is_open, stated_licence
from mircaps_core.schemas import CONFIGS, DOMAINS

Names = str | Iterable[str] | None

COMMERCIAL = "commercial"


@dataclass(frozen=True)
class Selection:
    """A row is chosen when it passes every filter that is not None. Build one with `Selection.of`."""

    sources: tuple[str, ...] | None = None
    categories: tuple[str, ...] | None = None
    domains: tuple[str, ...] | None = None
    licences: tuple[str, ...] | None = None

    @classmethod
    def of(cls, sources: Names, categories: Names, domain: Names, license: Names) -> "Selection":
        def listed(names: Names, normalise: Callable[[str], str]) -> tuple[str, ...] | None:
            if names is None:
                return None
            return tuple(sorted({normalise(name) for name in one_or_many(names)}))

        return cls(
            listed(sources, str), listed(categories, category_of), listed(domain, _domain), listed(license, _licence)
        )

    def shards(self, folder: Folder, config: str) -> list[tuple[str, Shard]]:
        """The shards that hold a chosen row, with their sources.

        If there is none, the error says which filter left none.
        """
        if config not in CONFIGS:
            raise MircapsError(f"There is no config named {config!r}. Choose from: {', '.join(CONFIGS)}.")
        for source in self.sources or ():
            folder.source(source)
        manifest = folder.manifest
        if self.categories:
            self._check_categories(folder)
        shards = manifest.shards(config)
        if not shards:
            raise MircapsError(f"The {config} config of {folder.root} is empty: {WHY_EMPTY[config]}.")
        chosen = [
            (source, shard)
            for source, shard in shards
            if (self.sources is None or source in self.sources)
            and (self.domains is None or manifest.sources[source].domain in self.domains)
        ]
        if not chosen:
            having = ", ".join(dict.fromkeys(f"{name} ({manifest.sources[name].domain})" for name, _ in shards))
            raise MircapsError(
                f"No {config} row is of the chosen sources and domains. These have {config} rows: {having}. "
                f"If a source lacks them, {WHY_EMPTY[config]}."
            )
        if self.categories is None and self.licences is None:
            return chosen
        columns = ["license", "category" if config == "region" else "objects.category"]
        if matching := [(source, shard) for source, shard in chosen if self._any_row(folder, shard, columns)]:
            return matching
        rows = pa.concat_tables(folder.read(shard.file, columns) for _, shard in chosen)
        raise MircapsError(
            f"No {config} row has the chosen categories and licences. The chosen sources have the categories "
            f"{_listing(_categories(rows)[0])}, and the licences {_listing(rows['license'])}. "
            "Widen the selection, or state the licence of your own images with `mircaps add --license`."
        )

    def mask(self, rows: pa.Table) -> Mask:
        """Which rows pass the category and licence filters. An image passes if any of its objects does."""
        chosen = np.ones(len(rows), bool)
        if (licences := self.licences) is not None:

            def allowed(licence: str) -> bool:
                return licence in licences or (COMMERCIAL in licences and is_open(licence))

            chosen &= numbers(map_distinct(rows["license"], allowed, pa.bool_()))
        if self.categories is not None:
            names, owners = _categories(rows)
            chosen &= np.bincount(owners[is_in(names, texts(self.categories))], minlength=len(rows)) > 0
        return chosen

    def _any_row(self, folder: Folder, shard: Shard, columns: list[str]) -> bool:
        with folder.parquet(shard.file) as file:
            return any(self.mask(file.read_row_group(group, columns)).any() for group in range(file.num_row_groups))

    def _check_categories(self, folder: Folder) -> None:
        """A misspelt name among right ones would silently narrow the selection."""
        labelled = folder.manifest.labelled_categories
        if unknown := set(self.categories or ()) - labelled - set(CATEGORIES):
            raise MircapsError(
                f"No source labels {', '.join(sorted(unknown))}. Labelled: {', '.join(sorted(labelled)) or 'nothing'}."
            )


def _categories(rows: pa.Table) -> tuple[pa.Array, Indices]:
    """Every category in the rows, and the row that each stands in."""
    if "category" in rows.column_names:
        return rows["category"], np.arange(len(rows))
    per_row = whole(pc.struct_field(rows["objects"], "category"))
    return per_row.flatten(), owners_of(per_row)


def _listing(column: pa.Array) -> str:
    return ", ".join(sorted(pc.unique(column).to_pylist())) or "(none)"


def _domain(name: str) -> str:
    if name.lower() not in DOMAINS:
        raise MircapsError(f"There is no domain named {name!r}. Choose from: {', '.join(DOMAINS)}.")
    return name.lower()


def _licence(name: str) -> str:
    return COMMERCIAL if name.lower() == COMMERCIAL else stated_licence(name)
