"""Which images may not leave this machine unless the user says so."""

from mircaps_build.engines import is_this_machine
from mircaps_build.runs.models import ModelOptions
from mircaps_core.columns import Column, texts
from mircaps_core.folder.restrictions import restricted_hashes
from mircaps_core.folder.store import Folder

WITHHELD = "restricted, and the server is on another machine"
HOW_TO_SEND = (
    "Images without an open licence, and their near-duplicates, go only to a server on this machine. "
    "If their terms let you send them to this one, add --send-restricted."
)
ALL_WITHHELD = f"Every chosen image is restricted, and nothing was sent. {HOW_TO_SEND}"


def withheld_hashes(folder: Folder, options: ModelOptions) -> Column:
    """The images that these models must not be shown: all restricted ones, if either runs on another machine."""
    endpoints = [each for each in (options.endpoint, options.verifier_endpoint) if each is not None]
    allowed = options.send_restricted or all(map(is_this_machine, endpoints))
    return texts([] if allowed else list(restricted_hashes(folder)))
