"""CLIPScore: 100 times the cosine between an image and a caption, as in torchmetrics and the paper's Table 3.

scorer = open_scorer(find_model())
for scores in scorer.scores((PictureFile(path), captions) for path, captions in pairs):
    ...  # one score for each caption
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from xxhash import xxh3_64, xxh3_64_hexdigest

from mircaps_build.extras import require_extra
from mircaps_core.errors import MircapsError
from mircaps_core.images.files import ImageFile

if TYPE_CHECKING:
    from mircaps_assess.clip.scorer import ClipScorer

# The paper names no model. This is the one that CLIPScore was defined with.
DEFAULT_MODEL = "openai/clip-vit-base-patch32"

# The documented name of an image that the scorer reads on its own threads.
PictureFile = ImageFile

_MODEL_FILES = (".json", ".txt", ".safetensors", ".bin")


class ClipUnavailable(MircapsError):
    """The extra is not installed, or the model cannot be had."""


@dataclass(frozen=True)
class ClipModel:
    name: str
    # The commit on the Hub, or None for a folder.
    revision: str | None
    # Changes with the weights, so that cached scores are never another model's.
    identity: str

    @property
    def public_name(self) -> str:
        """For results that get passed around: of a folder, only its own name."""
        return self.name if self.revision else Path(self.name).resolve().name


def find_model(name: str | None = None) -> ClipModel:
    """Pin a Hub id or a folder to exact weights, without loading them or torch."""
    name = name or DEFAULT_MODEL
    require_extra("assess", "CLIPScore", error=ClipUnavailable)
    if (folder := Path(name).expanduser()).is_dir():
        return ClipModel(str(folder), None, _content_hash(folder))
    from huggingface_hub import hf_hub_download

    try:
        commit = Path(hf_hub_download(name, "config.json")).parent.name
    except Exception as error:  # the Hub's errors derive from those of whichever HTTP library it uses
        raise ClipUnavailable(
            f"The CLIP model {name} is no folder, is not in the Hugging Face cache and could not be downloaded "
            f"({type(error).__name__}). Check the name and the connection, or give a folder that holds a CLIP model "
            "as --clip-model."
        ) from error
    return ClipModel(name, commit, xxh3_64_hexdigest(f"{name}@{commit}".encode()))


def open_scorer(model: ClipModel, device: str | None = None) -> "ClipScorer":
    """Load the model on `device`, by default the best one here."""
    from mircaps_assess.clip.scorer import ClipScorer

    return ClipScorer(model, device)


def _content_hash(folder: Path) -> str:
    if not (folder / "config.json").is_file():
        raise ClipUnavailable(f"{folder} has no config.json. Give a folder that `save_pretrained` wrote for CLIP.")
    hasher = xxh3_64()
    for path in sorted(path for path in folder.iterdir() if path.suffix in _MODEL_FILES and path.is_file()):
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
    return hasher.hexdigest()
