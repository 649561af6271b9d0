"""What other programs find the rows by: the README, whose YAML lists each config's shards, and the links in `data/`."""

import os
import shutil
from typing import Any

import yaml

from mircaps_core.folder.files import PARTIAL, names_in, replace_file
from mircaps_core.folder.store import STORED_NAME, Folder, digest
from mircaps_core.schemas import CONFIGS, IMAGE, SPLITS

README = "README.md"


def rows_digest(folder: Folder, config: str) -> str:
    return digest(str(folder.root), folder.manifest.shards(config))


def cache_label(folder: Folder, config: str | None = None) -> str:
    """Ends up in the Arrow caches of `datasets`, so that it serves no stale rows and `clean` can tell old caches.

    Stock `load_dataset` keys each cache on all three configs, our builder on one.
    """
    digests = [rows_digest(folder, name) for name in ([config] if config else CONFIGS)]
    return f"mircaps {digest(digests)} {folder.root}"


def readme_is_current(folder: Folder) -> bool:
    """It is not if a command died between the manifest and the README. Stock `load_dataset` then gives older rows."""
    path = folder.root / README
    return path.is_file() and cache_label(folder).split()[1].encode() in path.read_bytes()


def write_readme(folder: Folder) -> None:
    """Also renews `data/`, first, so that a README that is current vouches for both."""
    for config in CONFIGS:
        _link_shards(folder, config)
    label = cache_label(folder)
    configs: list[dict[str, Any]] = []
    for config in CONFIGS:
        shards = [shard for _, shard in folder.manifest.shards(config)]
        paths = {split: [shard.file.path for shard in shards if shard.split == split] for split in SPLITS}
        if files := [{"split": split, "path": own} for split, own in paths.items() if own]:
            configs.append({"config_name": config, "description": label, "data_files": files})
    if configs:
        configs[0]["default"] = True
    else:
        # With no config `datasets` would load whatever files it finds. This way it fails, and quotes the name.
        configs.append({"config_name": "image", "data_files": f"this dataset is empty, {IMAGE.why_empty}"})
    infos = [{"config_name": config["config_name"], "description": label} for config in configs]
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    header = yaml.dump({"configs": configs, "dataset_info": infos}, Dumper=dumper, sort_keys=False, width=10_000)
    replace_file(folder.root / README, [f"---\n{header}---\n{_body(folder)}".encode()])


def _link_shards(folder: Folder, config: str) -> None:
    """`data/<config>/*.parquet` is exactly the rows, while superseded shards stay in `shards/` for running jobs."""
    directory = folder.root / "data" / config
    live = {shard.file.path.rpartition("/")[2]: shard.file.path for _, shard in folder.manifest.shards(config)}
    present = names_in(directory)
    for name in present - live.keys():
        if STORED_NAME.search(name):
            (directory / name).unlink()
    for name in live.keys() - present:
        if (shard := folder.root / live[name]).exists():
            directory.mkdir(parents=True, exist_ok=True)
            try:
                os.link(shard, directory / name)
            except OSError:  # not every file system has links
                shutil.copyfile(shard, directory / (name + PARTIAL)).replace(directory / name)


def _body(folder: Folder) -> str:
    manifest = folder.manifest
    lines = [
        "# MIRCaps, a local build",
        "",
        "mircaps rewrites this file with every change. Load a config with `datasets.load_dataset(FOLDER, CONFIG)`.",
        "The shards hold absolute paths: after moving the folder, run `mircaps verify` once.",
        "",
        f"| Source | Domain | {' | '.join(f'`{config}` rows' for config in CONFIGS)} |",
        "|---|---|---:|---:|---:|",
    ]
    for name, entry in sorted(manifest.sources.items()):
        counts = " | ".join(f"{sum(manifest.row_counts(config, name).values()):,}" for config in CONFIGS)
        lines.append(f"| `{name}` | {entry.domain} | {counts} |")
    if manifest.is_demo:
        lines += ["", "This is the demo's model-labelled sample, not MIRCaps. The first real source replaces it."]
    for config in CONFIGS:
        if not manifest.shards(config):
            lines += ["", f"There is no `{config}` config: {CONFIGS[config].why_empty}."]
    return "\n".join(lines) + "\n"
