"""Rows as the prompt-completion examples that TRL trains on."""

from functools import cache

import numpy as np
import pyarrow as pa

from mircaps_core.columns import Column, Indices, lists, map_distinct, owners_of, whole
from mircaps_core.schemas import CONFIGS, IMAGE_CELL

_PART = pa.struct({"type": pa.string(), "text": pa.string()})
_TURNS = pa.list_(pa.struct({"role": pa.string(), "content": pa.list_(_PART)}))
EXAMPLES = pa.schema({"images": pa.list_(IMAGE_CELL), "prompt": _TURNS, "completion": _TURNS})

# Seven different answers to one prompt would teach a model to pick an aspect at random.
_ASK_ABOUT = {
    "size": "Describe the size of {object}.",
    "colour": "Describe the colour of {object}.",
    "action": "Describe what {object} is doing.",
    "state": "Describe the state of {object}.",
    "scene": "Describe the scene around {object}.",
    "detail": "Give one further detail about {object}.",
}
_SUBJECTS = {
    **{name: (config.prompt, config.prompt_object) for name, config in CONFIGS.items()},
    "region in context": ("Describe the object that the first image cuts out of the second.", "the cut-out object"),
    "region by box": ("Describe the object in the box.", "the object in the box"),
}


@cache
def prompt_for(subject: str, aspect: str | None = None) -> str:
    """What to ask for a caption of this aspect. `subject` is a config, `region in context` or `region by box`."""
    general, name = _SUBJECTS[subject]
    return _ASK_ABOUT.get(aspect or "", general).format(object=name)


def each_caption(rows: pa.Table, config: str) -> tuple[Column, Indices, Column]:
    """Every caption in the rows, the row that it stands in, and its aspect."""
    if CONFIGS[config].woven:
        return rows["caption"], np.arange(len(rows)), pa.nulls(len(rows), pa.string())
    per_row = whole(rows["captions"])
    return per_row.flatten(), owners_of(per_row), whole(rows["caption_info"]).flatten().field("aspect")


def trl_examples(rows: pa.Table, config: str, *, context: bool, prompt: str | None) -> pa.Table:
    """One example per caption. The images stay paths, so no pixel is copied."""
    captions, owners, aspects = each_caption(rows, config)
    shown = ["image", "context"] if context else ["image"]

    def user_turn(aspect: str | None) -> list[dict[str, object]]:
        text = prompt or prompt_for("region in context" if context else config, aspect)
        return [{"role": "user", "content": [*({"type": "image"} for _ in shown), {"type": "text", "text": text}]}]

    cells = pa.concat_arrays([whole(rows[name]) for name in shown])
    order = (owners[:, None] + np.arange(len(shown)) * len(rows)).ravel()
    images = lists(np.arange(len(owners) + 1) * len(shown), cells.take(order))
    return pa.table([images, map_distinct(aspects, user_turn, _TURNS), _assistant_turns(captions)], schema=EXAMPLES)


def _assistant_turns(captions: Column) -> pa.Array:
    one_each = np.arange(len(captions) + 1)
    parts = pa.StructArray.from_arrays([pa.repeat("text", len(captions)), whole(captions)], fields=list(_PART))
    turns = [pa.repeat("assistant", len(captions)), lists(one_each, parts)]
    return lists(one_each, pa.StructArray.from_arrays(turns, fields=list(_TURNS.value_type)))
