"""Time and peak memory of every command and loading call, at the paper's size and at a tenth of it.

python -m benchmarks.rehearsal WORK_DIR [--scales 0.1 1] [--only REGEX]

It needs about 30 GB and 4 million inodes. The figures are kept in WORK_DIR, so a run resumes; `--only` repeats the
steps that it matches.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import requests

from benchmarks.rehearsal.steps import STEPS
from benchmarks.timing import cost_of
from tests.build.captioning.scripted import good
from tests.build.grounding.stand_ins import good_scene
from tests.standins.chat_server import ChatServer

MOST_GROWTH, MOST_BYTES = 12, 2e9
_PROGRAMS = {"input": ["-m", "benchmarks.rehearsal.inputs"], "python": ["-c"]}


def answer(call):
    """The stand-in for a chat model. It never looks at the image."""
    if re.search(r"yes or no", call.prompt, re.I):
        return "Yes"
    if "numbered" in call.prompt or "Merge them" in call.prompt:
        return good_scene(call)
    if named := re.search(r"shows an? (.+?), cut|Describe that (.+?) in three", call.prompt):
        return f"A red {named[1]}." if named[1] else f"The {named[2]} has a notch."
    with suppress(IndexError):
        return good(call)
    return "The light is soft."


def shows_its_page(line, route):
    if address := re.search(r"http://127\S+/", line):
        session = requests.Session()
        session.trust_env = False
        session.get(address[0] + route).raise_for_status()
    return bool(address)


def run(step, work, scale, endpoint):
    words = [step.line] if step.kind == "python" else shlex.split(step.line.format(scale=scale, endpoint=endpoint))
    route = "grid?q=red" if words[0] == "view" else ""
    try:
        return cost_of(
            [*_PROGRAMS.get(step.kind, ["-m", "mircaps_cli"]), *words],
            work,
            lambda line: step.kind == "page" and shows_its_page(line, route),
            # Every file is local. Should one be missed, no real host is asked for it.
            MIRCAPS_MIRROR=endpoint,
            HF_HUB_OFFLINE="1",
        )
    except subprocess.CalledProcessError as error:
        print(f"{step.label} failed:\n{error.output[-2000:]}")
        return None


def rehearse(work, scale, only, endpoint):
    work.mkdir(parents=True, exist_ok=True)
    path = work / "figures.json"
    figures = json.loads(path.read_text()) if path.exists() else {}
    for step in STEPS:
        if re.search(only, step.label) if only else not figures.get(step.label):
            figures[step.label] = found = run(step, work, scale, endpoint)
            path.write_text(json.dumps(figures))
            if found:
                print(f"{scale:<4g} {step.label:<52} {found[0]:7.1f} s {found[1]:7.1f} s CPU {found[2] / 1e6:6.0f} MB")
    return figures


def misses(step, small, large):
    if large[0] > small[0] * MOST_GROWTH:
        yield f"takes {large[0] / small[0]:.1f} times as long"
    if large[2] > MOST_BYTES and not step.has_model:
        yield f"takes {large[2] / 1e9:.2f} GB"
    if step.most_seconds and large[0] > step.most_seconds:
        yield f"takes {large[0]:.1f} s, not under {step.most_seconds}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--scales", type=float, nargs="+", default=[0.1, 1])
    parser.add_argument("--only")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with ChatServer(answer) as server:
        runs = [
            rehearse(options.work.resolve() / f"{scale:g}", scale, options.only, server.url) for scale in options.scales
        ]
    if len(runs) != 2:
        return
    problems = []
    print("\n| Step | A tenth, s | All, s | Growth | A tenth, GB | All, GB |\n|---|---:|---:|---:|---:|---:|")
    for step in STEPS:
        small, large = (figures.get(step.label) for figures in runs)
        if not (small and large):
            problems.append(f"{step.label} has no figure")
        elif step.kind != "input":
            problems += [f"{step.label} {miss}" for miss in misses(step, small, large)]
            times = f"{small[0]:.1f} | {large[0]:.1f} | {large[0] / small[0]:.1f}x"
            print(f"| {step.label} | {times} | {small[2] / 1e9:.2f} | {large[2] / 1e9:.2f} |")
    sys.exit("\n".join(problems) or None)


main()
