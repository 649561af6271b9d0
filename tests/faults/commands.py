"""Every command that writes, with the state that it starts from."""

from dataclasses import dataclass

from tests.faults.processes import FullDisk, Kill, Pause

# These write nothing, or only read a file of predictions.
READ_ONLY = {"log", "sources", "recipe", "eval grounded", "eval referring"}


@dataclass(frozen=True)
class Case:
    """
    Attributes:
        line: The command. `{in}` is the folder of inputs, and other names in braces are fields of `Bench`.
        start: The name of a state in `STARTS`.
        done: What the command says, as a refusal, when it was killed after its work was done.
    """

    line: str
    start: str = "streets"
    done: str = ""

    def is_done(self, ended):
        return bool(self.done) and self.done in ended.output


_STREET = "--captions {in}/street/captions.csv --region-captions {in}/street/regions.csv"
_FETCH = "fetch ppe fgvc_aircraft --accept-license --box-order upstream"
_CAPTION = "caption --endpoint {captioner} --source yard --level image --use replace --no-verify -y"
_GROUND = "ground --endpoint {grounder} --segmenter stand-in --no-verify -y"
_JUDGE = "review --judge stand-in --endpoint {captioner} --per-source 1"
_PUBLISH = "publish lab/mircaps --include street --version"
_TRAIN = "--out out --steps 3 --save-every 1 --batch-size 1 --warmup 0 --dtype float32 --device cpu"
_VLM = "--model {idefics3} --max-pixels 1024 " + _TRAIN

# Each state is made from another by command lines, and by the methods of `Bench` that are named with `!`.
STARTS = {
    "streets": (
        "nothing",
        f"add {{in}}/street --name street --license CC-BY-4.0 --attribution Us {_STREET}",
        "add {in}/yard --name yard --license LicenseRef-private",
    ),
    "captioned": ("streets", _CAPTION, _JUDGE),
    "rated elsewhere": ("captioned", "review --export ratings.json", "!forget_ratings"),
    "removed": ("captioned", "remove yard", "exclude street/p1"),
    "damaged": ("streets", "!damage"),
    "edited": ("streets", "edit {in}/edits.csv"),
    "moved": ("streets", "!move"),
    "exported": ("streets", "export coco out"),
    "staged": ("streets", f"{_PUBLISH} 0.9.0 --dry-run --out out"),
    "blocks": ("nothing", "add {in}/blocks --name blocks --license CC0-1.0"),
    "grounded": ("blocks", _GROUND),
    "published": ("nothing", _FETCH, "publish lab/mircaps --version 1.0.0 --dry-run --out version", "!forget_folder"),
}

CASES = {
    "demo": Case("demo", "nothing"),
    "first add": Case(f"add {{in}}/street.tar.gz --name street {_STREET}", "nothing"),
    "second add": Case("add {in}/more --name street --region-captions {in}/more/regions.csv --map car=bus"),
    "add --replace": Case("add {in}/more --name yard --replace"),
    "add of captions": Case("add {in}/yard --name yard --captions {in}/yard/captions.csv"),
    "add without PATH": Case(
        "add --name yard --captions {in}/yard/captions.csv --region-captions {in}/yard/regions.csv"
    ),
    "fetch": Case(_FETCH, "nothing"),
    "fetch of a version": Case("fetch --release version --accept-license", "published"),
    "caption": Case(_CAPTION),
    "sets": Case("sets {set} --use off", "captioned"),
    "ground": Case(_GROUND, "blocks"),
    "ground --redo": Case(_GROUND + " --redo --stage masks", "grounded"),
    "assess": Case("assess --no-clip --no-quality --out out"),
    "view --html": Case("view --html page.html"),
    "review --judge": Case(_JUDGE),
    "review --export": Case("review --export ratings.json", "captioned"),
    "review --merge": Case("review --merge ratings.json", "rated elsewhere"),
    "review --report": Case("review --report", "captioned"),
    "export llava": Case("export llava out"),
    "export mircaps": Case("export mircaps out"),
    "export yolo": Case("export yolo out"),
    "export webdataset": Case("export webdataset out --shard-megabytes 0.004"),
    "export --overwrite": Case("export internvl out --overwrite", "exported"),
    "train captioner": Case("train captioner " + _VLM),
    "train detector": Case("train detector --model {rt_detr} --image-size 64 " + _TRAIN),
    "train drc": Case("train drc " + _VLM, "grounded"),
    "train scm": Case("train scm " + _VLM, "grounded"),
    "eval captions": Case("eval captions --endpoint {captioner} --split train --metric bleu --resamples 0"),
    "eval detection": Case("eval detection --model {rt_detr} --split train --save boxes.json", done="exists"),
    "publish --dry-run": Case(f"{_PUBLISH} 1.0.0 --dry-run --out out", "staged"),
    "publish": Case(f"{_PUBLISH} 1.0.0 --public", done="already has version"),
    "exclude": Case("exclude street/p0"),
    "exclude --undo": Case("exclude --undo street/p1", "removed", done="list lacks"),
    "edit": Case("edit {in}/edits.csv"),
    "undo of edits": Case("undo --commit 3", "edited", done="was not taken back"),
    "undo of an add": Case("undo --commit 2", done="was not taken back"),
    "verify --repair": Case("verify --repair", "damaged"),
    "repair after a move": Case("verify", "moved"),
    "remove": Case("remove yard", done="no source named"),
    "remove --purge": Case("remove yard --purge", "captioned", done="already out"),
    "clean": Case("clean", "removed"),
}

# Different commands that write to one place, or of which one changes what the other reads.
PAIRS = [
    ("second add", "remove"),
    ("caption", "add --replace"),
    ("exclude", "caption"),
    ("second add", "edit"),
    ("edit", "clean"),
    ("second add", "clean"),
    ("publish", "clean"),
    ("assess", "clean"),
    ("second add", "export yolo"),
    ("export --overwrite", "export yolo"),
]

# Narrow places that a few seeded points would miss: the command, the last operation that matches, and the fault.
WEAK_POINTS = [
    ("repair after a move", "README.md", Kill),
    ("repair after a move", "README.md", Pause),
    ("second add", "create.*labels/q0.txt", lambda at: Kill(at, torn=9)),
    ("verify --repair", "create.*labels/", lambda at: FullDisk(at, room=9)),
    ("verify --repair", "crops/.*jpg$", lambda at: Kill(at, torn=9)),
    ("remove", "create.*lists/", lambda at: FullDisk(at, brief=True)),
    ("export yolo", r"create.*\.jpg\.partial$", lambda at: FullDisk(at, brief=True)),
    ("export --overwrite", "rename out/mircaps-export", Kill),
    ("train captioner", "create out/checkpoint-2/adapter_config", lambda at: FullDisk(at, room=8192)),
    ("train captioner", "rename out/mircaps-training", Pause),
    ("publish", "create mircaps/published/lab--mircaps.json", Kill),
    ("publish --dry-run", "rename out/data", Pause),
]
