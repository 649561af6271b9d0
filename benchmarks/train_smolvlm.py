"""Fine-tune SmolVLM-256M on the COCO sample's captions, and score it on the held-out images.

python -m benchmarks.train_smolvlm DIR [STAGE...]

It runs the commands that a user would. The base model is scored twice: with the prompt of the training, and asked for
one short sentence, since COCO's captions are short and a prompt alone might close the gap.
"""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks.generated_sources import COCO

SCORE = ["eval", "captions", "--split", "validation", "--split", "test"]
WORDS = ["--metric", "bleu", "--metric", "cider", "--metric", "meteor", "--metric", "chair"]
SHORT = "Describe the image in one short sentence."
STAGES = {
    "add": ["add", COCO, "--name", "coco", "--captions", COCO / "captions.json"],
    "base": [*SCORE, *WORDS, "--model", "smolvlm", "--save", "base.json"],
    "prompted": [*SCORE, *WORDS, "--model", "smolvlm", "--prompt", SHORT, "--save", "prompted.json"],
    "train": ["train", "captioner", "--model", "smolvlm", "--steps", 40, "--batch-size", 4, "--out", "tuned"],
    "tuned": [*SCORE, *WORDS, "--model", "tuned", "--save", "tuned.json", "--baseline", "base.json"],
    "compare": [*SCORE, *WORDS, "tuned.json", "--baseline", "prompted.json"],
}

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    directory.mkdir(exist_ok=True)
    for stage in sys.argv[2:] or STAGES:
        start, arguments = time.perf_counter(), [*map(str, STAGES[stage]), "--root", "mircaps"]
        subprocess.run([sys.executable, "-m", "mircaps_cli", *arguments], cwd=directory, check=True)
        print(f"{stage}: {time.perf_counter() - start:.0f} s\n", flush=True)
