"""The YAML at the top of a Hugging Face dataset's README.md: its configs, their files and their class names."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, NamedTuple

from mircaps_core.errors import MircapsError
from mircaps_core.lenient_json import as_list
from mircaps_fetch.labels.yolo import load_yaml
from mircaps_fetch.tree import Member

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_LARGEST_CARD = 5_000_000
_MOST_FEATURES = 100_000
_WRAPPERS = ("feature", "dtype", "sequence", "list", "large_list", "struct")

# The names of each `ClassLabel`, by the names of the columns that lead to it.
ClassLabels = dict[tuple[str, ...], Sequence[str]]


class Card(NamedTuple):
    """What a card says of one config."""

    config: str = ""
    # As `fnmatch` reads them. Without any, all files are the config's.
    patterns: Sequence[str] = ()
    features: Any = None
    licence: str = ""
    other_configs: Sequence[str] = ()

    def covers(self, path: str) -> bool:
        # An imagefolder's config may list only its images.
        is_shared = path == "README.md" or path.rpartition("/")[2].startswith("metadata.")
        return not self.patterns or is_shared or any(fnmatchcase(path, pattern) for pattern in self.patterns)


def read_card(members: Sequence[Member], config: str | None = None) -> Card:
    """Without a `config`: the default one, as `datasets` chooses it."""
    file = next((each for each in members if each.path == "README.md" and each.size < _LARGEST_CARD), None)
    found = file and _FRONT_MATTER.match(file.read().decode("utf-8-sig", errors="replace"))
    # Any other front matter is none of our business, also where it is not valid.
    is_card = found and re.search(r"(?m)^(configs|dataset_info):", found[1])
    fields = next(iter(_records(load_yaml("README.md", found[1]))), {}) if found and is_card else {}
    configs = {_text(each.get("config_name", "default")): each for each in _records(fields.get("configs"))}
    marked = (
        name for name, each in configs.items() if name == "default" or _text(each.get("default")).lower() == "true"
    )
    chosen = config or next(marked, next(iter(configs)) if len(configs) == 1 else "")
    if (configs or config) and chosen not in configs:
        have = f"the configs {', '.join(configs)}. Choose one with --config" if configs else "no configs"
        raise MircapsError(f"The dataset has {have}" + (f", not {config}." if config else "."))
    infos = [each for each in _records(fields.get("dataset_info")) if each.get("config_name", chosen) == chosen]
    licence = re.search(r"(?m)^license:[\s-]*([\w.-]+)", found[1]) if found else None
    return Card(
        chosen,
        _patterns(configs.get(chosen, {})),
        infos[0].get("features") if infos else None,
        licence[1] if licence else "",
        [name for name in configs if name != chosen],
    )


def class_labels(features: Any) -> ClassLabels:
    """From features as a Parquet file's JSON has them, or as a card's YAML does."""
    found: ClassLabels = {}
    waiting: list[tuple[tuple[str, ...], Any]] = [((), features)]
    # YAML's aliases can make a small file a tree without end.
    for path, node in waiting:
        if len(waiting) > _MOST_FEATURES:
            break
        if isinstance(node, list):
            waiting += ((path, each) for each in node)
        elif not isinstance(node, dict):
            continue
        elif node.get("_type") == "ClassLabel" or path[-1:] == ("class_label",):
            names = node.get("names")
            names = [names.get(str(at)) for at in range(len(names))] if isinstance(names, dict) else as_list(names)
            found[tuple(key for key in path if key != "class_label")] = [_text(name) for name in names]
        else:
            own = (*path, node["name"]) if isinstance(node.get("name"), str) else path
            waiting += ((own if key in _WRAPPERS else (*own, key), value) for key, value in node.items())
    return found


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _patterns(config: dict[str, Any]) -> list[str]:
    directory = f"{_text(config.get('data_dir'))}/".removeprefix("./").lstrip("/")
    entries = [each.get("path") if isinstance(each, dict) else each for each in as_list(config.get("data_files"))]
    listed = islice((path for entry in entries for path in as_list(entry)), _MOST_FEATURES)
    paths = list(filter(None, map(_text, listed))) or ["*"] * bool(directory)
    return [directory + path.removeprefix("./").replace("**/", "*") for path in paths]


def _records(value: Any) -> list[dict[str, Any]]:
    return [each for each in as_list(value) if isinstance(each, dict)]
