"""What a command dropped, changed or left unmatched."""

from collections import Counter
from collections.abc import Iterator

import pyarrow as pa

from mircaps_core.columns import Column, table_of
from mircaps_core.spreadsheet import csv_parts

REPORT_COLUMNS = pa.schema({"reason": pa.string(), "item": pa.string(), "detail": pa.string()})


class Report:
    """Items counted by reason, for the closing summary and the report file, and notes for the summary alone."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.notes: list[str] = []
        self._single: list[tuple[str, str, str]] = []
        self._batches: list[pa.Table] = []

    def add(self, reason: str, item: str, detail: str = "") -> None:
        self.counts[reason] += 1
        self._single.append((reason, item, detail))

    def add_all(self, reason: str, items: Column, details: Column | str = "") -> None:
        if len(items):
            self.counts[reason] += len(items)
            self._batches.append(table_of(REPORT_COLUMNS, reason=reason, item=items, detail=details))

    def note_once(self, *notes: str) -> None:
        """For what many files of one input may each give cause to say."""
        self.notes += [note for note in dict.fromkeys(notes) if note not in self.notes]

    def merge(self, other: "Report") -> None:
        self.counts += other.counts
        self.notes += other.notes
        self._single += other._single
        self._batches += other._batches

    def csv_parts(self) -> Iterator[bytes]:
        """The report file: `reason,item,detail`."""
        reasons, items, details = zip(*self._single, strict=True) if self._single else ((), (), ())
        return csv_parts([table_of(REPORT_COLUMNS, reason=reasons, item=items, detail=details), *self._batches])
