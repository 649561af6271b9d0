"""What the staged shards of a source hold. The card and the release notes are made from this."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.columns import Column
from mircaps_core.published import DUPLICATE, local_config


class Tally(defaultdict[str, Counter[str]]):
    """Counters by topic, such as `counts`, `licences` and `categories`."""

    def __init__(self) -> None:
        super().__init__(Counter)

    @classmethod
    def of(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            for topic, counter in tally.items():
                total[topic].update(counter)
        return total

    def add_rows(self, config: str, rows: pa.Table) -> None:
        level, counts = local_config(config), self["counts"]
        if level == "grounded":
            counts["grounded captions"] += len(rows)
            self._count("methods", rows["method"])
            return
        origins = pc.struct_field(pc.list_flatten(rows["caption_info"]), "origin")
        counts["captions" if level == "image" else "region captions"] += len(origins)
        self._count("origins", origins)
        if level == "image":
            categories = pc.list_flatten(pc.struct_field(rows["objects"], "category"))
            counts.update({"pictures": len(rows), "boxes": len(categories)})
            self._count("categories", categories)
            self._count("box origins", pc.list_flatten(pc.struct_field(rows["objects"], "origin")))
            self._count("licences", rows["license"])
            if level != config:
                counts["restricted pictures"] += len(rows)
                self._count("restrictions", rows["restriction"])
                self._count("twins", rows["sha256"].filter(pc.equal(rows["restriction"], DUPLICATE)))

    def _count(self, topic: str, values: Column) -> None:
        for found in pc.value_counts(values).to_pylist():
            self[topic][found["values"] or "unknown"] += found["counts"]
