"""The `datasets` builder behind `mircaps.load_dataset`, which chooses rows without decoding an image."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Unpack

import datasets
import pyarrow as pa

from mircaps_core.arguments import FilterKeywords, RowKeywords, among, with_keywords
from mircaps_core.chosen import Filters
from mircaps_core.columns import conformed
from mircaps_core.conversations import EXAMPLES, trl_examples
from mircaps_core.errors import MircapsError
from mircaps_core.folder.readme import cache_label
from mircaps_core.folder.store import Root, digest
from mircaps_core.schemas import CONFIGS, ROWS, SPLITS, features_of
from mircaps_core.stripes import Stripe, mixed_stripes, read_stripe, stripes_in_order


class MIRCaps(datasets.ArrowBasedBuilder):  # type: ignore[misc]
    """Builds `image`, `region` or `grounded` from a dataset folder. It takes the keywords of `load_dataset`, and
    those of any `datasets.DatasetBuilder`."""

    BUILDER_CONFIGS: ClassVar = [datasets.BuilderConfig(name=name) for name in CONFIGS]
    DEFAULT_CONFIG_NAME = "image"

    def __init__(
        self,
        config_name: str = "image",
        *,
        root: Root = None,
        context: bool = False,
        format: Literal["trl"] | None = None,
        prompt: str | None = None,
        **options: Any,
    ) -> None:
        if format not in (None, "trl"):
            raise MircapsError(f"There is no format named {format!r}. Give format='trl', or leave it out.")
        if prompt is not None and format is None:
            raise MircapsError("A prompt is only used with format='trl'. Add that, or leave the prompt out.")
        if context and config_name != "region":
            raise MircapsError("context=True is for the region config: the other two show the whole image.")
        chosen = among(options, FilterKeywords)
        self._chosen = Filters(root, **chosen).open(config_name, keep_leaks=True)
        self._context, self._trl, self._prompt = context, format == "trl", prompt
        self._label = cache_label(self._chosen.folder, config_name)
        # One release of `datasets` cannot always read another's cache.
        key = digest(datasets.__version__, self._label, self._chosen.identity, context, format, prompt)
        others = {name: value for name, value in options.items() if name not in chosen}
        super().__init__(config_name=config_name, hash=key, **{"dataset_name": "mircaps"} | others)

    @property
    def splits(self) -> list[str]:
        """The splits that have a chosen row."""
        return [split for split in SPLITS if any(shard.split == split for _, shard in self._chosen.shards)]

    def _info(self) -> datasets.DatasetInfo:
        features = features_of(EXAMPLES if self._trl else ROWS[self._chosen.config])
        if self._context and not self._trl:
            features["context"]["decode"] = True
        return datasets.DatasetInfo(description=self._label, features=datasets.Features.from_dict(features))

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        generators = []
        for split in self.splits:
            files = [(source, shard.file) for source, shard in self._chosen.shards if shard.split == split]
            # A shuffle buffer only mixes nearby rows, so a stream has to bring the sources together itself.
            stripes = mixed_stripes(files) if dl_manager.is_streaming else stripes_in_order([f for _, f in files])
            generators.append(datasets.SplitGenerator(split, {"stripes": stripes}))
        return generators

    def _generate_tables(self, stripes: list[Stripe]) -> Iterator[tuple[str, pa.Table]]:
        for stripe in stripes:
            rows = conformed(read_stripe(self._chosen.folder.root, stripe), ROWS[self._chosen.config])
            rows = self._chosen.choose(rows)
            if self._trl:
                rows = trl_examples(rows, self._chosen.config, context=self._context, prompt=self._prompt)
            if len(rows):
                yield f"{stripe[0].path}:{stripe[0].start}", rows.cast(self.info.features.arrow_schema)


@with_keywords
def load_dataset(
    name: str = "image",
    split: Any = None,
    *,
    context: bool = False,
    format: Literal["trl"] | None = None,
    prompt: str | None = None,
    streaming: bool = False,
    cache_dir: str | None = None,
    root: Root = None,
    **chosen: Unpack[RowKeywords],
) -> Any:
    """Load a config as ordinary `datasets` objects: one dataset if `split` is given, else a dict of them.

    Raises:
        MircapsError: The folder, the config or the selection is empty; the message says why.

    Args:
        name: `image`, `region` or `grounded`.
        split: `train`, `validation` or `test`, or a slice such as `train[:10%]`.
        context: For `region`: decode the whole image too. With `format="trl"` it is the second image.
        format: `trl` gives `images`, `prompt` and `completion`, one example per caption.
        prompt: With `format="trl"`, the prompt of every example, in place of one that names the caption's aspect.
        streaming: Read the shards as they are needed, with the sources interleaved, and cache nothing.
        cache_dir: Where `datasets` keeps its Arrow files.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
    """
    builder = MIRCaps(name, root=root, context=context, format=format, prompt=prompt, cache_dir=cache_dir, **chosen)
    if absent := [known for known in SPLITS if known in str(split) and known not in builder.splits]:
        raise MircapsError(
            f"No chosen {name} row is in the {absent[0]} split, which happens with few images. "
            f"Load {' or '.join(builder.splits)}, widen the selection, or bring more images with `mircaps add`."
        )
    if streaming:
        return builder.as_streaming_dataset(split)
    builder.download_and_prepare()
    return builder.as_dataset(split)
