"""`assess`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mircaps_cli.options import DeviceOption, RayOption, RootOption

if TYPE_CHECKING:
    from mircaps_core.assessment import Assessment, Figure

app = typer.Typer()

_SUMMARISED = {
    "width": "width", "height": "height", "brightness": "brightness", "contrast": "contrast", "sharpness": "sharpness",
    "niqe": "NIQE", "brisque": "BRISQUE", "piqe": "PIQE",
}  # fmt: skip


@app.command()
def assess(
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON, and nothing else.")] = False,
    sample: Annotated[int | None, typer.Option(metavar="N", help="Open only N images, and give 95% intervals.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the sample.")] = 0,
    against: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Your own images, to check for near-duplicates.")
    ] = None,
    quality: Annotated[bool, typer.Option("--quality/--no-quality", help="NIQE, BRISQUE and PIQE.")] = True,
    clip: Annotated[bool, typer.Option("--clip/--no-clip", help="CLIPScore. Needs the assess extra.")] = True,
    clip_model: Annotated[
        str | None,
        typer.Option(
            "--clip-model",
            "--model",
            metavar="ID",
            help="A CLIP model's Hub id or folder. Default: openai/clip-vit-base-patch32.",
            rich_help_panel="Models",
        ),
    ] = None,
    device: DeviceOption = None,
    ray: RayOption = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Put the report and its files here too.")] = None,
    root: RootOption = None,
) -> None:
    """Measure the dataset as the paper does, and write an HTML report."""
    from mircaps_assess import assess
    from mircaps_core.folder import files

    # Ray prints its warnings, which must not get into the JSON.
    with redirect_stdout(sys.stderr):
        result = assess(
            root,
            sample=sample,
            seed=seed,
            against=against,
            quality=quality,
            clip=clip,
            clip_model=clip_model,
            device=device,
            ray=ray,
            out=out,
        )
    if as_json:
        sys.stdout.buffer.write(files.as_json(result.assessment))
    else:
        _print_summary(result.assessment)
    for line in (*result.assessment.left_out.values(), f"Report: {result.report}"):
        print(line, file=sys.stderr if as_json else sys.stdout)


def _print_summary(assessment: "Assessment") -> None:
    overall, paper, duplicates = assessment.overall, assessment.paper, assessment.duplicates
    counts = overall.counts
    print(
        f"{counts.pictures:,} images, {counts.boxes:,} boxes, {counts.captions:,} captions, "
        f"{counts.region_captions:,} region captions"
    )
    heading = f"  95% interval, from {assessment.sample.size:,} images" if assessment.sample else ""
    print(f"  {'':<20}{'mean':>10}{'paper':>10}{heading}")
    for name, title in _SUMMARISED.items():
        _print_figure(title, overall.measures.get(name), paper["measures"][name])
    for level in ("image", "region"):
        _print_figure(f"CLIPScore, {level}", overall.clip_score.get(level), paper["clip_score"][level])
    advice = " Run: mircaps verify" if overall.integrity.corrupted else ""
    print(f"Corrupted: {overall.integrity.corrupted:,} of {overall.integrity.checked:,} images.{advice}")
    print(
        f"Images with a near-duplicate: {duplicates.pictures_with_twin:,}. "
        f"Validation or test images with one in train: {sum(duplicates.leaks.values()):,}."
    )
    if own := assessment.against:
        splits = ", ".join(f"{count:,} in {split}" for split, count in own.by_split.items())
        print(
            f"Your images with a near-duplicate in the dataset: {own.pictures_with_twin:,} of {own.pictures:,}"
            + (f" ({splits}); see against.csv." if splits else ".")
        )
        if own.unreadable:
            print(f"Your files that could not be read, and were not checked: {len(own.unreadable):,}; see the report.")


def _print_figure(title: str, figure: "Figure | None", paper: float) -> None:
    if figure:
        interval = f"  {figure.interval[0]:,.2f} to {figure.interval[1]:,.2f}" if figure.interval else ""
        print(f"  {title:<20}{figure.mean:>10,.2f}{paper:>10,.2f}{interval}")
