"""A grounder as a step, which an executor may run anywhere."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from mircaps_build.executors import Announce
from mircaps_build.grounding.grounder import Grounder
from mircaps_build.grounding.image import Keep, Picture
from mircaps_build.grounding.settings import Settings
from mircaps_core.folder.grounding import Kind

# A row of that kind, or the answers that were turned down since the last image was finished.
Result: TypeAlias = tuple[Kind, Mapping[str, Any]] | Counter[str]


@dataclass
class GroundStep:
    """`wanted` counts the results to make, by kind, and so decides which models are loaded at the start."""

    settings: Settings
    run_number: int
    wanted: Counter[str]

    @property
    def runs_a_model(self) -> bool:
        """Rather than only talking to a server."""
        settings = self.settings
        return bool(self._segments or self._discovers or settings.drc or settings.scm or settings.models.runs_here)

    def open(self, announce: Announce) -> None:
        self._grounder = Grounder(self.settings, announce)
        self._grounder.load_perception(segmenter=self._segments, detector=self._discovers)
        describes = self._discovers or self.wanted["descriptions"] > 0
        self._grounder.load_labellers(describer=describes, narrator=describes or self.wanted["scenes"] > 0)

    def run(
        self,
        items: Iterable[Picture],
        keep: Callable[[Picture, Result], None],
        finished: Callable[[Picture], None],
    ) -> None:
        def keep_for(image: Picture) -> Keep:
            return lambda kind, row: keep(image, (kind, row))

        def finish(image: Picture) -> None:
            keep(image, +self._grounder.rejected)
            self._grounder.rejected.clear()
            finished(image)

        self._grounder.run_apart(items, self.run_number, keep_for, finish)

    @property
    def _discovers(self) -> bool:
        return self.wanted["discoveries"] > 0

    @property
    def _segments(self) -> bool:
        return self.wanted["masks"] > 0 or (self._discovers and not self.settings.boxes_only)
