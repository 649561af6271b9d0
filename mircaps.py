"""The MIRCaps builder for `datasets`, and `load_dataset`, which selects rows without decoding an image."""

from collections.abc import Iterator
from dataclasses import astuple
from typing import Any, ClassVar, Literal

import datasets
import pyarrow as pa

from mircaps_core.chosen import repointed
from mircaps_core.conversations import EXAMPLES, trl_examples
from mircaps_core.errors import MircapsError
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.readme import cache_label
from mircaps_core.folder.store import Root, digest
from mircaps_core.images.drawing import show
from mircaps_core.schemas import CONFIGS, ROWS, SPLITS, features_of
from mircaps_core.selection import Names, Selection
from mircaps_core.stripes import Stripe, mixed_stripes, read_stripe, stripes_in_order

__all__ = ["MIRCaps", "MircapsError", "load_dataset", "show"]


class MIRCaps(datasets.ArrowBasedBuilder):  # type: ignore[misc]
    """Builds `image`, `region` or `grounded` from a dataset folder. See `load_dataset` for the arguments."""

    BUILDER_CONFIGS: ClassVar = [datasets.BuilderConfig(name=name) for name in CONFIGS]
    DEFAULT_CONFIG_NAME = "image"

    def __init__(
        self,
        config_name: str = "image",
        *,
        root: Root = None,
        sources: Names = None,
        categories: Names = None,
        domain: Names = None,
        license: Names = None,
        context: bool = False,
        format: Literal["trl"] | None = None,
        prompt: str | None = None,
        **builder_options: Any,
    ) -> None:
        if format not in (None, "trl"):
            raise MircapsError(f"There is no format named {format!r}. Give format='trl', or leave it out.")
        if prompt is not None and format is None:
            raise MircapsError("A prompt is only used with format='trl'. Add that, or leave the prompt out.")
        if context and config_name != "region":
            raise MircapsError("context=True is for the region config: the other two show the whole image.")
        folder = open_folder(root)
        self._selection = Selection.of(sources, categories, domain, license)
        self._shards = self._selection.shards(folder, config_name)
        self._config_name, self._context, self._trl, self._prompt = config_name, context, format == "trl", prompt
        self._folder = folder
        self._label = cache_label(folder, config_name)
        # One release of `datasets` cannot always read another's cache.
        key = digest(datasets.__version__, self._label, astuple(self._selection), context, format, prompt)
        super().__init__(config_name=config_name, hash=key, **builder_options)

    @property
    def splits(self) -> list[str]:
        """The splits that have a chosen row."""
        return [split for split in SPLITS if any(shard.split == split for _, shard in self._shards)]

    def _info(self) -> datasets.DatasetInfo:
        features = features_of(EXAMPLES if self._trl else ROWS[self._config_name])
        if self._context and not self._trl:
            features["context"]["decode"] = True
        return datasets.DatasetInfo(description=self._label, features=datasets.Features.from_dict(features))

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        generators = []
        for split in self.splits:
            files = [(source, shard.file) for source, shard in self._shards if shard.split == split]
            # A shuffle buffer only mixes nearby rows, so a stream has to bring the sources together itself.
            stripes = mixed_stripes(files) if dl_manager.is_streaming else stripes_in_order([f for _, f in files])
            generators.append(datasets.SplitGenerator(split, {"stripes": stripes}))
        return generators

    def _generate_tables(self, stripes: list[Stripe]) -> Iterator[tuple[str, pa.Table]]:
        for stripe in stripes:
            rows = read_stripe(self._folder.root, stripe)
            rows = repointed(rows.filter(self._selection.mask(rows)), self._folder)
            if self._trl:
                rows = trl_examples(rows, self._config_name, context=self._context, prompt=self._prompt)
            if len(rows):
                yield f"{stripe[0].path}:{stripe[0].start}", rows.cast(self.info.features.arrow_schema)


def load_dataset(
    name: str = "image",
    split: Any = None,
    *,
    root: Root = None,
    sources: Names = None,
    categories: Names = None,
    domain: Names = None,
    license: Names = None,
    context: bool = False,
    format: Literal["trl"] | None = None,
    prompt: str | None = None,
    streaming: bool = False,
    cache_dir: str | None = None,
) -> Any:
    """Load a config as ordinary `datasets` objects: one dataset if `split` is given, else a dict of them.

    Args:
        name: `image`, `region` or `grounded`.
        split: `train`, `validation` or `test`, or a slice such as `train[:10%]`.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        sources: Keep the rows of these sources.
        categories: Keep the regions of these categories, or the images that have one of them.
        domain: `general` or `cctv`.
        license: `commercial` keeps images that may be redistributed and used commercially; or SPDX ids.
        context: For `region`: decode the whole image too. With `format="trl"` it is the second image.
        format: `trl` gives `images`, `prompt` and `completion`, one example per caption.
        prompt: With `format="trl"`, the prompt of every example, in place of one that names the caption's aspect.
        streaming: Read the shards as they are needed, with the sources interleaved, and cache nothing.
        cache_dir: Where `datasets` keeps its Arrow files.

    Raises:
        MircapsError: The folder, the config or the selection is empty; the message says why.
    """
    builder = MIRCaps(
        name,
        root=root,
        sources=sources,
        categories=categories,
        domain=domain,
        license=license,
        context=context,
        format=format,
        prompt=prompt,
        cache_dir=cache_dir,
    )
    if absent := [known for known in SPLITS if known in str(split) and known not in builder.splits]:
        raise MircapsError(
            f"No chosen {name} row is in the {absent[0]} split, which happens with few images. "
            f"Load {' or '.join(builder.splits)}, widen the selection, or bring more images with `mircaps add`."
        )
    if streaming:
        return builder.as_streaming_dataset(split)
    builder.download_and_prepare()
    return builder.as_dataset(split)
