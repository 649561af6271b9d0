"""A working directory that can be put in a known state, and all that a user could see in it."""

import hashlib
import re
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import datasets
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

import mircaps
from mircaps_core.folder.clean import clean
from mircaps_core.folder.ratings import read_ratings
from mircaps_core.folder.store import read_folder
from mircaps_core.folder.verify import verify
from tests.faults.commands import STARTS
from tests.faults.processes import run

# These tell of the last run or of the order of the work, or are caches, or are compared by their rows.
_NOT_RESULTS = re.compile(
    r"cache/|mircaps/(history/|reports/|downloads/|generated/|assessment/cache/|tables/.*/crops-|ratings/answers.jsonl"
    r"|manifest.json$|consent.json$|.*\.lock$)"
)


class Undisturbed(NamedTuple):
    """What loads before and after each command, the operations of the last, and `Bench.result`."""

    states: list[dict]
    operations: list[str]
    result: dict


class Bench:
    """`fields` fill the braces of command lines; a function is called when its name is first needed."""

    def __init__(self, directory, snapshots, hub, fields):
        self.directory, self.root, self._snapshots, self._hub = directory, directory / "mircaps", snapshots, hub
        self._fields = fields | {"set": lambda: next(iter(read_folder(self.root).manifest.caption_sets))}
        self._loaded = {}
        self.undisturbed = cache(self._undisturbed)
        (snapshots / "nothing").mkdir()

    def __getitem__(self, name):
        if callable(self._fields[name]):
            self._fields[name] = self._fields[name]()
        return self._fields[name]

    def arguments(self, line):
        return [word.format_map(self) for word in line.split()]

    def succeed(self, line):
        ended = run(self.arguments(line))
        assert ended.code == 0, ended.output
        return ended

    def reset(self, start):
        """Always in the same place, since shards hold absolute paths."""
        if not (snapshot := self._snapshots / start).exists():
            former, *steps = STARTS[start]
            self.reset(former)
            for step in steps:
                getattr(self, step[1:])() if step.startswith("!") else self.succeed(step)
            shutil.copytree(self.directory, snapshot, symlinks=True)
        for path in self.directory.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copytree(snapshot, self.directory, symlinks=True, dirs_exist_ok=True)
        self._hub.repos.clear()

    def _undisturbed(self, start, *lines):
        self.reset(start)
        states = [self.loaded()]
        for line in lines:
            operations = run(self.arguments(line)).operations if len(lines) > 1 else self.succeed(line).operations
            states.append(self.loaded())
        return Undisturbed(states, operations, self.result())

    def loaded(self):
        """By loader and source, the rows with the hashes of their images. The lock keeps loading from repairing."""
        if not self.root.is_dir():
            return {"stock": {}, "ours": {}}
        lock = FileLock(self.root / "history" / ".lock", timeout=0)
        with suppress(Timeout):
            lock.acquire()
        try:
            return {"stock": self._rows("README.md", self._stock), "ours": self._rows("manifest.json", self._ours)}
        finally:
            lock.release()

    def _rows(self, index, load):
        if not (self.root / index).exists():
            return {}
        # Loading is slow, and its result depends on the shards that the index names and on nothing else.
        text = (self.root / index).read_text()
        shards = sorted(path for path in self.root.glob("shards/*/*.parquet") if path.name in text)
        key = (text if index == "README.md" else read_folder(self.root).manifest.root, *map(_hash, shards))
        if key not in self._loaded:
            self._loaded[key] = [
                (config, split, row)
                for config in sorted(_configs(text))
                for split, dataset in load(config).items()
                for row in dataset.data.to_pylist()
            ]
        by_source = {}
        for config, split, row in self._loaded[key]:
            images = {name: _hash(row[name]["path"]) for name in ("image", "context") if name in row}
            by_source.setdefault(row["source"], []).append((config, split, row | images))
        return by_source

    def _stock(self, config):
        return datasets.load_dataset(str(self.root), config)

    def _ours(self, config):
        return mircaps.load_dataset(config, root=self.root)

    def result(self):
        """Once `verify` has passed and `clean` has run: every file, generated row and rating, and the Hub."""
        found = {"loaded": self.loaded()}
        assert verify(self.root).problems == []
        clean(self.root)
        for path in self.directory.rglob("*"):
            name = path.relative_to(self.directory).as_posix()
            if not (path.is_dir() or _NOT_RESULTS.match(name)):
                found[name] = path.is_symlink(), _hash(path)
        parts = (pq.read_table(path).to_pylist() for path in self.root.glob("generated/**/*.parquet"))
        found["generated"] = {repr(row | {"run": 0}) for rows in parts for row in rows}
        ratings = read_ratings(read_folder(self.root))
        found["ratings"] = {(each.rated, each.rater, each.question, each.answer) for each in ratings}
        for name, repo in self._hub.repos.items():
            found[name] = repo.private, {tag: repo.at(tag).files for tag in repo.tags}
        return found

    def damage(self):
        for pattern in ("tables/*/crops-*", "datasets/*/labels/*0.txt", "datasets/*/*_metadata.csv"):
            for path in self.root.glob(pattern):
                path.unlink()

    def move(self):
        """As if it had been built elsewhere."""
        self.root.rename(elsewhere := self.directory / "elsewhere")
        self.succeed("clean --root elsewhere")
        elsewhere.rename(self.root)

    def forget_ratings(self):
        shutil.rmtree(self.root / "ratings")

    def forget_folder(self):
        shutil.rmtree(self.root)


def _hash(path):
    with suppress(FileNotFoundError):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    return None


def _configs(index):
    return {config for config in ("image", "region", "grounded") if f"shards/{config}/" in index}
