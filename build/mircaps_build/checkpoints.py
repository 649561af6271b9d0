"""Every model is loaded through here, so that none runs code from the Hub, and none runs without its weights."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any, NoReturn

import transformers
from huggingface_hub import try_to_load_from_cache
from transformers.integrations import hub_kernels
from transformers.utils.import_utils import is_env_variable_true

from mircaps_build.engines.local.devices import is_out_of_memory
from mircaps_core.errors import MircapsError

_NEVER_USED = re.compile(r"^pooler\.|\.num_batches_tracked$")
_CLASS_HEAD = re.compile(r"class_embed|class_labels_classifier|score_head")


def _refuse_kernel(name: str, **_: object) -> NoReturn:
    raise MircapsError(f"This model needs the Hub's compiled code {name}. To run that, set USE_HUB_KERNELS=YES.")


# Several kinds of quantization fetch their kernels whatever this variable says, some only at the first image.
if not is_env_variable_true("USE_HUB_KERNELS"):
    hub_kernels.get_kernel_hub = _refuse_kernel  # type: ignore[attr-defined]


class Checkpoint:
    """A Hub id or a folder."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._revision = name, revision

    @cached_property
    def config(self) -> Any:
        """Changes to it shape the model."""
        return self.load(transformers.AutoConfig)

    def load(self, kind: Any, **options: Any) -> Any:
        """A processor or tokenizer of this class."""
        with without_bars():
            revision = self._revision or "main"
            return kind.from_pretrained(self.name, revision=revision, trust_remote_code=False, **options)

    def model(self, kind: Any, **options: Any) -> Any:
        """Refuses one that lacks weights: transformers would make them up, and only warn.

        With `ignore_mismatched_sizes`, a detector's class heads alone may be new.
        """
        # A config.json may name a Hub repository as either implementation.
        options |= {"attn_implementation": None, "experts_implementation": None}
        model, report = self.load(kind, config=self.config, output_loading_info=True, **options)
        made_up = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        if options.get("ignore_mismatched_sizes"):
            made_up = set(filterfalse(_CLASS_HEAD.search, made_up))
        if missing := sorted(filterfalse(_NEVER_USED.search, made_up)):
            raise ValueError(f"it lacks weights such as {missing[0]} ({len(missing):,} in all)")
        return model

    @property
    def commit(self) -> str | None:
        """On the Hub, once it has been loaded. A folder has none."""
        if Path(self.name).is_dir():
            return None
        config = try_to_load_from_cache(self.name, "config.json", revision=self._revision)
        return Path(config).parent.name if isinstance(config, str) else self._revision


@contextmanager
def loading(
    name: str, wanted: str, role: str = "model", option: str = "--model", error: type[MircapsError] = MircapsError
) -> Iterator[None]:
    """Turns a failure into advice. `wanted` says what `option` takes."""
    try:
        yield
    except Exception as cause:  # transformers, safetensors and the Hub each have their own
        if is_out_of_memory(cause):
            advice = f"Close what else is using it, or choose a smaller one with {option}."
            raise error(f"The {role} {name} does not fit in memory. {advice}") from cause
        advice = f"Give {option} the Hub id or the folder of {wanted}."
        if isinstance(cause, ImportError):
            advice = "The fault is not the model's: install the package that it needs, and run the command again."
        raise error(f"The {role} {name} could not be loaded: {str(cause).strip()[:400]}\n{advice}") from cause


@contextmanager
def without_bars() -> Iterator[None]:
    """Without transformers' bars for reading and writing weights. Its own switch would also hide a long download's."""
    hook = transformers.logging.set_tqdm_hook(lambda bar, given, named: bar(*given, **named | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook)


@contextmanager
def quietly(quiet: bool = True) -> Iterator[None]:
    """Without transformers' report on the weights that a model leaves unused."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR if quiet else verbosity)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
