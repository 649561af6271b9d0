"""What `add` was given, as a list of files: a folder, an archive, a video, a Hub dataset or a `datasets` object."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from mircaps_core.arguments import File
from mircaps_core.errors import MircapsError, full_disk_behind
from mircaps_core.folder.store import Folder, digest
from mircaps_core.images.reading import decode, encode_crop
from mircaps_core.outputs import EXPORT_MARK
from mircaps_core.parallel import on_threads
from mircaps_core.report import Report
from mircaps_fetch.labels.model import ReadOptions, Workspace, first_and_count, uploader_note
from mircaps_fetch.labels.pairing import images_in
from mircaps_fetch.tree import Member, file_member, open_tree

if TYPE_CHECKING:
    import datasets

Given: TypeAlias = "File | datasets.Dataset | datasets.IterableDataset | Mapping[str, Any]"

# Each stays open, and a process may commonly open 1,024 files.
MOST_SHARDS = 900

_HUB_ID = re.compile(r"(hf://datasets/|https://huggingface\.co/datasets/)?(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")
_SHARDS = (".tar", ".tar.gz", ".tgz")


class Input(NamedTuple):
    # A file or folder; None for `datasets` objects, which `datasets` holds by the paths that stand for them.
    path: Path | None
    # The same for the same input, also when its content has changed.
    key: str
    config: str | None = None
    from_hub: bool = False
    datasets: Mapping[str, Any] = {}


def find_input(given: Given, config: str | None) -> Input:
    """Downloads a Hub dataset into the Hugging Face cache."""
    if not isinstance(given, str | os.PathLike):
        splits = given if isinstance(given, Mapping) else {getattr(given, "split", None) or "dataset": given}
        if not all(hasattr(each, "with_format") and hasattr(each, "features") for each in splits.values()):
            raise MircapsError(f"Cannot add a {type(given).__name__}. Give a path, a Hub id or a datasets.Dataset.")
        key = digest([str(dataset.features) for dataset in splits.values()])
        return Input(None, key, datasets={f"{split}.arrow": dataset for split, dataset in splits.items()})
    path = Path(given).expanduser()
    if path.exists():
        return Input(path, digest(os.fsencode(path.resolve()), *[config] * bool(config)), config)
    # A mistyped file in a folder that exists is no Hub id.
    if not isinstance(given, str) or not (hub := _HUB_ID.fullmatch(given)) or (not hub[1] and path.parent.exists()):
        raise MircapsError(f"There is no folder or archive {path}. Check the path.")
    snapshot, config = _download(hub[2], hub[3], config)
    return Input(snapshot, digest(hub[2].lower(), config), config or None, from_hub=True)


@contextmanager
def open_input(
    found: Input, folder: Folder, source: str, skip: Path, report: Report
) -> Iterator[tuple[Sequence[Member], ReadOptions, bool]]:
    """The input's files, what readers need beside them, and whether it is an export of ours.

    What a failed run has unpacked stays for the next.
    """

    @cache
    def stored() -> dict[str, str]:
        rows = folder.table(source, "images", ["sha256", "file_name"]).to_pylist()
        paths = {row["sha256"]: f"{folder.images_dir(source)}/{row['file_name']}" for row in rows}
        return {sha256: path for sha256, path in paths.items() if os.path.exists(path)}

    workspace = Workspace(folder.work_dir(source), stored)
    with ExitStack() as opened:

        def files_of(inputs: Iterable[tuple[str, Path]]) -> list[Member]:
            return opened.enter_context(open_tree(inputs, folder.root, report, skip=skip))

        members = files_of([("", found.path)]) if found.path else [Member(path, 0, "", "") for path in found.datasets]
        if exported := any(each.name == EXPORT_MARK for each in members):
            members = [each for each in members if each.name != EXPORT_MARK]
        features = None
        if found.config or any(each.path == "README.md" for each in members):
            members, features = _by_the_card(members, found, report)
        kinds = (*_SHARDS, ".zip") if found.from_hub else _SHARDS
        shards = {
            each.path: Path(each.place) for each in members if each.path.endswith(kinds) and isinstance(each.place, str)
        }
        # On the Hub, images beside the archives are the card's illustrations.
        if shards and (found.from_hub or not images_in(members)):
            if len(shards) > MOST_SHARDS:
                raise MircapsError(f"There are over {MOST_SHARDS} archives, the limit. Add them in parts.")
            members = [*files_of(shards.items()), *(each for each in members if each.path not in shards)]
            members.sort(key=lambda each: each.path)
        yield members, ReadOptions(workspace=workspace, features=features, datasets=found.datasets), exported
    shutil.rmtree(workspace.images, ignore_errors=True)


def _by_the_card(members: list[Member], found: Input, report: Report) -> tuple[list[Member], Any]:
    """The files of the chosen config, and its features."""
    from mircaps_fetch.labels.dataset_card import Card, read_card
    from mircaps_fetch.labels.paper import source_directories

    card = read_card(members, found.config)
    # A dataset folder of ours has a card too, but its images are in the paper's layout.
    if card.patterns and source_directories(members):
        card = Card()
    if (outside := [each for each in members if not card.covers(each.path)]) and not found.from_hub:
        report.notes.append(f"Not read, as the config in README.md leaves them out: {first_and_count(outside)}.")
    if card.other_configs:
        report.notes.append(f"The config {card.config} was read; --config takes {', '.join(card.other_configs)}.")
    if card.licence:
        report.notes.append(uploader_note(card.licence))
    return [each for each in members if card.covers(each.path)], card.features


def _download(repo: str, revision: str | None, config: str | None) -> tuple[Path, str]:
    """The directory, and the config that was chosen."""
    from huggingface_hub import errors, snapshot_download

    from mircaps_fetch.labels.dataset_card import read_card

    def snapshot(patterns: Sequence[str]) -> Path:
        return Path(snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=[*patterns] or None))

    try:
        readme = snapshot(["README.md"]) / "README.md"
        card = read_card([file_member(readme)] if readme.exists() else [], config)
        patterns = [*card.patterns, "README.md", "metadata.*", "*/metadata.*"] if card.patterns else []
        return snapshot(patterns), card.config
    except MircapsError:
        raise
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on its page, and run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}"
    except errors.RepositoryNotFoundError:
        problem = "is neither a folder here nor a dataset on the Hub. For a private one, run `hf auth login`"
    except Exception as error:  # the Hub's errors derive from those of whichever HTTP library it uses
        if full_disk_behind(error):
            raise
        problem = (
            f"is no folder here, and could not be downloaded from the Hub ({type(error).__name__}). Check the name and "
            "the connection; the same command resumes"
        )
    raise MircapsError(f"{repo} {problem}.")


def with_originals(members: Sequence[Member], folder: Folder, source: str) -> list[Member]:
    """An export's files, with the source's own image in place of each that only lost its metadata or was converted.

    So labels that were corrected in an export come back to the images that they were exported with.
    """
    names = folder.table(source, "images", ["image_id", "file_name"]).to_pydict()
    paths = [folder.images_dir(source) / name for name in names["file_name"]] if names["file_name"] else []
    stored = {image_id.partition("/")[2]: path for image_id, path in zip(names["image_id"], paths, strict=True)}
    images = {each.path for each in images_in(members)}

    def original(member: Member) -> Member:
        if member.path in images and (path := stored.get(member.stem) or stored.get(member.stem.partition(".")[2])):
            with suppress(MircapsError):
                own, exported = file_member(path), member.read()
                if (data := own.read()) != exported:
                    pixels = decode(data)
                    if np.array_equal(decode(exported), pixels) or exported == encode_crop(pixels):
                        return own._replace(path=member.path)
        return member

    return list(on_threads(original, members, 32))
