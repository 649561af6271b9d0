"""Random sequences of changes, held against a small model of what the rows must be."""

import copy
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import mircaps
from mircaps_core.folder import chunks
from mircaps_core.folder.commit import open_folder
from tests.builders import jpeg, write, yolo_row
from tests.changes import change, generate, live

CLASSES = ("car", "person")
# Places that do not overlap. A region is known by its image, its place and its class; None stands for the image.
PLACES = ((4, 4, 24, 24), (36, 4, 24, 24), (68, 34, 24, 24))
NAMES = ("a", "b", "c")

labels = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from(CLASSES), st.sampled_from([0, 0.5, 1.5])), unique_by=lambda row: row[0]
)
inputs = st.dictionaries(st.sampled_from(NAMES), labels, min_size=1)
# After how many renamed files the command dies, if it does.
kills = st.none() | st.none() | st.integers(0, 12)


class Killed(BaseException):
    pass


@dataclass
class Model:
    boxes: dict = field(default_factory=dict)  # image -> {(place, class): shift}
    first_shifts: dict = field(default_factory=dict)  # region -> where it was first seen, which its id comes from
    imported: dict = field(default_factory=dict)  # subject -> text
    generated: set = field(default_factory=set)
    use: str = "off"
    hidden: dict = field(default_factory=dict)  # subject -> texts that a person took out
    written: dict = field(default_factory=dict)  # subject -> texts that a person wrote
    dropped: set = field(default_factory=set)

    def subjects(self):
        images = [name for name in sorted(self.boxes) if (name, None) not in self.dropped]
        return [(name, box) for name in images for box in (None, *self.boxes[name]) if (name, box) not in self.dropped]

    def anchored(self, subject):
        return subject, self.first_shifts.get(subject)

    def captions(self, subject):
        below = {self.imported[subject]} if subject in self.imported else set()
        if self.anchored(subject) in self.generated and (
            self.use == "replace" or (self.use == "default" and not below)
        ):
            below = {f"Generated {subject[1][1] if subject[1] else 'image'}."}
        return (below - self.hidden.get(subject, set())) | self.written.get(subject, set())

    def rows(self):
        return {
            each: (each[1] and self.boxes[each[0]][each[1]], sorted(self.captions(each))) for each in self.subjects()
        }


class Dataset(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root, self.model, self.past, self.ids, self.texts = Path("mircaps").resolve(), Model(), [], {}, 0
        # What `undo` takes out of the rows is kept, and the next run takes it back.
        self.ever_generated = set()
        shutil.rmtree(self.root, ignore_errors=True)

    def text(self):
        self.texts += 1
        return f"Text number {self.texts}."

    def run(self, command, after, kill=None):
        """A command that is killed leaves the rows as before or as after, and can then be run again."""
        number = mircaps.log()[0].number if (self.root / "manifest.json").exists() else 0
        if kill is not None:
            calls, replace = iter(range(kill)), os.replace

            def dying(*arguments):
                if next(calls, None) is None:
                    raise Killed
                replace(*arguments)

            try:
                with mock.patch("os.replace", dying):
                    command()
            except Killed:
                open_folder(self.root)
                assert self.found() in (self.model.rows(), after.rows())
        if kill is None or mircaps.log()[0].number == number:
            command()
        if mircaps.log()[0].number != number:
            self.past.append(self.model)
        self.model = after

    def found(self):
        images, regions, found, found_ids = live(self.root, "image"), live(self.root, "region"), {}, {}
        for image_id, row in images.items():
            name, objects = image_id[2:], row["objects"]
            found[name, None] = None, sorted(row["captions"])
            for region_id, (x, *_), category in zip(
                objects["region_id"], objects["bbox"], objects["category"], strict=True
            ):
                subject = name, (int(x // 32), category)
                found_ids[subject] = region_id
                captions = regions.pop(region_id, {"captions": [], "image": {"path": "."}})
                assert os.path.exists(captions["image"]["path"])
                found[subject] = x - PLACES[subject[1][0]][0], sorted(captions["captions"])
        assert not regions
        self.found_ids = found_ids
        assert set(live(self.root, "grounded")) == {key for key, row in images.items() if row["objects"]["bbox"]}
        return found

    def id_of(self, subject):
        return self.found_ids[subject] if subject[1] else f"s/{subject[0]}"

    @initialize(given=inputs)
    def first_add(self, given):
        self.add(given, True, None)

    @rule(given=inputs, captioned=st.booleans(), kill=kills)
    def add(self, given, captioned, kill):
        after, files = copy.deepcopy(self.model), {"classes.txt": "\n".join(CLASSES)}
        lines = {"captions": ["file_name,caption"], "region_captions": ["file_name,box_index,caption"]}
        for name, rows in given.items():
            after.boxes[name] = {(place, category): shift for place, category, shift in rows}
            for box, shift in after.boxes[name].items():
                after.first_shifts.setdefault((name, box), shift)
            boxes = [(CLASSES.index(kind), (PLACES[at][0] + shift, *PLACES[at][1:])) for at, kind, shift in rows]
            files |= {f"{name}.jpg": jpeg(NAMES.index(name)), f"{name}.txt": "".join(yolo_row(*box) for box in boxes)}
            if captioned:
                after.imported[name, None] = self.text()
                lines["captions"].append(f"{name}.jpg,{after.imported[name, None]}")
            if captioned and rows:  # the same file again, which now speaks of the first box alone
                after.imported = {key: text for key, text in after.imported.items() if key[0] != name or not key[1]}
                after.imported[name, rows[0][:2]] = text = self.text()
                lines["region_captions"].append(f"{name}.jpg,0,{text}")
        shutil.rmtree("in", ignore_errors=True)
        write("in", files)
        write(".", {f"{key}.csv": "\n".join(own) for key, own in lines.items()})
        self.run(lambda: mircaps.add("in", "s", index_from=0, **{key: f"{key}.csv" for key in lines}), after, kill)

    @precondition(lambda self: self.model.boxes)
    @rule(use=st.sampled_from(["default", "replace", "off"]), kill=kills)
    def caption(self, use, kill):
        after = copy.deepcopy(self.model)
        self.ever_generated |= set(map(after.anchored, after.subjects()))
        after.generated, after.use = set(self.ever_generated), use
        self.run(lambda: generate(self.root, use=use, source="s"), after, kill)

    @precondition(lambda self: self.model.subjects())
    @rule(data=st.data(), pack=st.booleans(), kill=kills)
    def edit_caption(self, data, pack, kill):
        after, subject = copy.deepcopy(self.model), data.draw(st.sampled_from(self.model.subjects()))
        old = data.draw(st.sampled_from([*sorted(after.captions(subject)), ""]))
        new = "" if old and data.draw(st.booleans()) else self.text()
        after.hidden.setdefault(subject, set()).add(old)
        after.written[subject] = (after.written.get(subject, set()) | {new}) - {old, ""}
        self.run(lambda: mircaps.edit([change(self.id_of(subject), "caption", old, new)], pack=pack), after, kill)

    @precondition(lambda self: self.model.subjects())
    @rule(data=st.data(), kill=kills)
    def drop(self, data, kill):
        after, subject = copy.deepcopy(self.model), data.draw(st.sampled_from(self.model.subjects()))
        after.dropped.add(subject)
        self.run(lambda: mircaps.edit([change(self.id_of(subject), "drop")]), after, kill)

    @precondition(lambda self: any((name, None) in self.model.dropped for name in self.model.boxes))
    @rule()
    def restore(self):
        after = copy.deepcopy(self.model)
        images = [(name, None) for name in after.boxes]
        after.dropped.difference_update(images)
        self.run(lambda: mircaps.edit([change(self.id_of(each), "restore") for each in images]), after)

    @precondition(lambda self: self.model.boxes)
    @rule(kill=kills)
    def remove(self, kill):
        after = copy.deepcopy(self.model)
        after.boxes, after.imported = {}, {}
        self.run(lambda: mircaps.remove("s"), after, kill)

    @precondition(lambda self: self.past)
    @rule(kill=kills)
    def undo(self, kill):
        before, now = self.past.pop(), self.model
        self.run(mircaps.undo, before, kill)
        assert self.past.pop() is now

    @rule(kill=kills)
    def clean(self, kill):
        self.run(mircaps.clean, self.model, kill)
        self.past = []

    @invariant()
    def rows_are_the_models(self):
        open_folder(self.root)
        assert self.found() == self.model.rows()
        for subject, region_id in self.found_ids.items():
            assert self.ids.setdefault(self.model.anchored(subject), region_id) == region_id

    def teardown(self):
        if (self.root / "manifest.json").exists():
            mircaps.clean()
            assert mircaps.verify().problems == []


@pytest.mark.parametrize("chunk_weight", [30, 80_000])
@pytest.mark.slow
def test_the_rows_are_right_after_any_sequence_of_changes(root, monkeypatch, chunk_weight):
    monkeypatch.setattr(chunks, "_MOST_WEIGHT", chunk_weight)
    examples = int(os.environ.get("MIRCAPS_TEST_SEQUENCES", 8))
    limits = settings(
        max_examples=examples,
        stateful_step_count=20,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Dataset, settings=limits)
