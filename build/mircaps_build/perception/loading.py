"""What a segmenter and a detector have in common."""

from collections.abc import Iterator
from contextlib import contextmanager

from mircaps_build.checkpoints import Checkpoint
from mircaps_build.engines.local.devices import is_out_of_memory
from mircaps_build.runs.models import public_name
from mircaps_core.errors import MircapsError


@contextmanager
def running(role: str) -> Iterator[None]:
    """A model that fitted when it was loaded may not once the chat model lies beside it."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise MircapsError(
            f"The {role} ran out of memory. What was made so far is kept. "
            f"Run --stage masks alone first, or choose a smaller model with --{role}."
        ) from None


def origin_of(checkpoint: Checkpoint) -> str:
    """As `model:facebook/sam-vit-base@70c1a07f894e`, once the model has been loaded."""
    return f"model:{public_name(checkpoint.name)}" + (f"@{commit[:12]}" if (commit := checkpoint.commit) else "")
