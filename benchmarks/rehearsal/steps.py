"""The rehearsal's script. Each step is a new process in the work folder, and finds what the steps before it left."""

from typing import NamedTuple

CONFIGS = ("image", "region", "grounded")
FIVE = "fgvc_aircraft.tar.gz dfs_fire_smoke.zip crowdhuman.zip od_virat_tiny.zip mcships.zip"
FETCH, RESTORE = (
    f"fetch --accept-license --release {release}"
    + "".join(f" --archive input/archives/{name}" for name in names.split())
    for release, names in {
        "input/release": f"{FIVE} coco2014_licences.zip",
        "staged": f"{FIVE} coco2014.zip cub.tar.gz dfire.zip cq_fire_smoke.zip",
    }.items()
)
TEN = "ten --captions ten.csv --region-captions ten_regions.csv"
SERVER = "--endpoint {endpoint} --yes"
TWO = f"caption --source crowdhuman --level image --limit 2 --use replace {SERVER}"


class Step(NamedTuple):
    """`kind` says what `line` is: `command`, `python`, `page` (a command that serves one), or untimed `input`."""

    label: str
    line: str
    kind: str = "command"
    most_seconds: float | None = None
    has_model: bool = False


def untimed(line):
    return Step(line, line, "input")


def loading(label, call, row="[0]", first_call=True):
    module = call.partition(".")[0]
    code = f"import {module}; rows = {call}; " + (f"rows{row}" if row else "next(iter(rows))")
    if row and first_call:
        yield Step(f"{label}, first call", code, "python")
    yield Step(f"{label}, cached" if row else label, code, "python", most_seconds=2 if row else None)


def loads():
    for config in CONFIGS:
        yield from loading(f"Stock `{config}`", f"datasets.load_dataset('mircaps', '{config}')", "['train'][0]")
        yield from loading(f"Our `{config}`", f"mircaps.load_dataset('{config}')", "['train'][0]")
    for label, options in {
        "with filters": "categories='person', domain='cctv', sources='od_virat_tiny'",
        "`commercial`, with `context`": "license='commercial', context=True",
        "for TRL": "format='trl'",
    }.items():
        yield from loading(f"Our `region` {label}", f"mircaps.load_dataset('region', 'train', {options})")
    yield from loading("Our `region`, `train[:1%]`", "mircaps.load_dataset('region', 'train[:1%]')", first_call=False)
    yield from loading("Stock stream", "datasets.load_dataset('mircaps', 'region', split='train', streaming=True)", "")
    for config in CONFIGS:
        yield from loading(f"Our `{config}` stream", f"mircaps.load_dataset('{config}', 'train', streaming=True)", "")
    yield Step("`show`", "import mircaps; mircaps.show(mircaps.load_dataset('grounded', 'train')[0])", "python")


def with_model(label, line, **more):
    return Step(f"{label} \N{DAGGER}", line, has_model=True, **more)


def training(kind, model, options=""):
    return with_model(f"`train {kind}`", f"train {kind} --model models/{model} --steps 1 --out runs/{kind} {options}")


FORMATS = ("yolo", "coco", "llava", "qwen", "internvl", "webdataset", "mircaps")
STEPS = [
    untimed("stand_in {scale}"),
    untimed("checkpoints"),
    Step("`demo`", "demo"),
    Step("`fetch`", f"{FETCH} --box-order upstream"),
    Step("`fetch` again", FETCH),
    Step("`sources`", "sources"),
    *loads(),
    Step("`verify`", "verify"),
    Step("`assess`", "assess --no-clip"),
    Step("`assess` again", "assess --no-clip"),
    with_model("`assess`, CLIPScore of 100", "assess --sample 100 --clip-model models/clip"),
    Step("`view`, to the first search", "view --no-browser", "page"),
    Step("`view --html`", "view --html sample.html"),
    Step("`review`, to the page", "review --no-browser", "page"),
    with_model("`review --judge`, 10 items", "review --judge stand-in --limit 10 --endpoint {endpoint}"),
    Step("`review --export`", "review --export study.json"),
    Step("`review --merge`", "review --merge study.json"),
    Step("`review --report`", "review --report"),
    *(Step(f"`export {format}`", f"export {format} exported/{format}") for format in FORMATS),
    Step("`publish --dry-run`", "publish lab/mircaps --version 1.0.0 --dry-run --out staged"),
    *loading("Published `region`", "datasets.load_dataset('staged', 'region')", "['train'][0]"),
    Step("`fetch` that version", f"{RESTORE} --root restored"),
    untimed("move restored moved"),
    Step("`verify --repair` after moving it", "verify --repair --root moved"),
    untimed("ten_images"),
    Step("`add` ten images", f"add {TEN} --name mine", most_seconds=10),
    Step("`add` ten captions", "add --name mine --captions ten_more.csv", most_seconds=10),
    Step("`recipe`", "recipe"),
    with_model("`caption` two CrowdHuman images", f"{TWO} --set ten", most_seconds=10),
    with_model("`caption` an image of each source", f"caption --set ten --limit 13 --use replace {SERVER}"),
    Step("`sets`", "sets"),
    Step("`sets --use off`", "sets ten --use off"),
    Step("`exclude`", "exclude dfire/dfir0000010"),
    Step("`exclude --undo`", "exclude --undo dfire/dfir0000010"),
    with_model("`ground` an image of each source", f"ground --stage objects --stage scene --limit 13 {SERVER}"),
    untimed("grounding_results"),
    Step("Packing a mask and a description of every box", "sets ten --use off"),
    *loading("Stock `grounded` with those", "datasets.load_dataset('mircaps', 'grounded')", "['train'][0]"),
    Step("`export glamm`", "export glamm exported/glamm"),
    untimed("predictions"),
    *(Step(f"`eval {task}`", f"eval {task} predicted/{task}.json") for task in ("captions", "detection", "referring")),
    with_model("`eval grounded`", "eval grounded predicted/grounded.json --text-model models/bert"),
    with_model("`eval` of a server, one source", "eval captions --source ppe --metric cider --endpoint {endpoint}"),
    training("captioner", "idefics3"),
    # With validation images to hold out, the model would spend minutes on scoring them.
    training("detector", "rt_detr", "--split train --split validation"),
    training("drc", "idefics3"),
    training("scm", "idefics3", "--composed"),
    untimed("captions_of_everything"),
    Step("`sets --use replace`, captions of every box", "sets all --use replace"),
    *loading("Stock `region` with those", "datasets.load_dataset('mircaps', 'region')", "['train'][0]"),
    Step("`clean`", "clean"),
    Step("`add` all as one source", "add exported/mircaps --name big --root one"),
    Step("The same again", "add exported/mircaps --name big --root one"),
    Step("`add` ten images to it", f"add {TEN} --name big --root one", most_seconds=10),
    Step("`add` ten captions to it", "add --name big --captions ten_more.csv --root one", most_seconds=10),
    Step("`add` ten box captions to it", "add --name big --region-captions ten_boxes.csv --root one", most_seconds=10),
    Step("`remove --purge` it", "remove big --purge --root one"),
    Step("`clean` it away", "clean --root one"),
]
