"""How fast the viewer answers, over HTTP and in Chromium, and its peak memory.

python -m benchmarks.viewer ROOT [--edit] [--scan]

It only reads the folder, unless `--edit` is given: then it also makes edits in the page, and undoes them.
`python -m benchmarks.rehearsal WORK_DIR` leaves a folder of the paper's size in WORK_DIR/1/moved.
"""

import argparse
import os
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress

import requests

from benchmarks.timing import timed
from mircaps_assess.view.editing import IDLE_SECONDS
from mircaps_core.folder.store import read_folder

REPEATS = 9


def report(label, seconds, note=""):
    print(f"{label:<64} {statistics.median(seconds) * 1000:7.0f} ms, slowest {max(seconds) * 1000:5.0f}  {note}")


def over_http(url, started):
    session = requests.Session()
    session.trust_env = False

    def get(route, **query):
        response = session.get(url + route, params=query)
        response.raise_for_status()
        return response

    def grid(label, queries):
        runs = [timed(lambda query=query: get("grid", **query).json()) for query in queries]
        report(label, [seconds for seconds, _ in runs], f"{statistics.median(r['total'] for _, r in runs):,.0f} found")

    first = get("grid").json()
    report("command started to first page", [time.perf_counter() - started], f"{first['all']:,} images")
    get("grid", q="the")
    report("command started to search ready", [time.perf_counter() - started])
    chance = random.Random(0)
    words = [re.findall(r"[a-z]+", card["caption"].lower()) for card in first["cards"]]
    words = [own[-4:] for own in words if len(own) >= 4][:REPEATS]
    grid("a page of the grid", [{"page": chance.randint(1, first["all"] // 60 + 1)} for _ in range(REPEATS)])
    grid("split and category", [{"split": "train", "category": chance.choice(first["categories"])} for _ in words])
    grid("most objects first", [{"order": "objects", "page": page + 1} for page in range(REPEATS)])
    grid("search: one word", [{"q": own[-1]} for own in words])
    grid("search: four words", [{"q": " ".join(own)} for own in words])
    grid("search: a phrase", [{"q": f'"{" ".join(own)}"'} for own in words])
    grid("search: the letter a", [{"q": "a"}] * REPEATS)
    grid("search: while typing", [{"q": own[-1][:2], "typing": 1} for own in words])
    grid("search: a phrase of common words", [{"q": f'"{each}"'} for each in ("is a", "on the", "in the", "with a")])
    regions = [{"of": "regions", "category": chance.choice(first["categories"])} for _ in words]
    grid("regions: one class", regions)
    grid("regions: lowest score first", [{"of": "regions", "order": "lowest", "page": at + 1} for at in range(REPEATS)])
    grid("regions: search for one word", [{"of": "regions", "q": own[-1]} for own in words])
    crowded = get("grid", order="objects").json()["cards"][:REPEATS]
    for label, cards in (("an image's details", first["cards"]), ("details of the most crowded", crowded)):
        runs = [timed(get, "details", id=card["image_id"])[0] for card in cards]
        report(label, runs, f"{statistics.median(card['objects'] for card in cards):.0f} objects")
    runs = [timed(get, "image", id=card["image_id"], size="card")[0] for card in first["cards"]]
    report("a thumbnail", runs, "of {width} x {height} pixels".format(**first["cards"][0]))
    return [own[-1] for own in words]


def in_browser(url, words, edit):
    from playwright.sync_api import sync_playwright

    # From the change of address to the first frame that shows its result.
    script = """async (changes) => {
        const start = performance.now();
        await go(changes);
        await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
        return (performance.now() - start) / 1000;
    }"""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        page.goto(url)
        page.wait_for_selector(".card")
        ids = page.locator(".card").evaluate_all("(cards) => cards.map((card) => card.dataset.id)")
        for label, changes in (
            ("Chromium: open an image", [{"id": image_id} for image_id in ids[:REPEATS]]),
            ("Chromium: search", [{"id": None, "q": word} for word in dict.fromkeys(words)]),
        ):
            runs = []
            for change in changes:
                page.wait_for_timeout(400)
                runs.append(page.evaluate(script, change))
            report(label, runs)
        if edit:
            editing(page, ids[:REPEATS])


def editing(page, ids):
    """From the key press to the first frame that shows the saved result."""
    script = """async () => {
        const start = performance.now();
        await ACTION;
        if (byId("unsaved").about) throw new Error(byId("unsaved").textContent);
        await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
        return (performance.now() - start) / 1000;
    }"""
    runs = {"a caption": [], "a box dropped": [], "undo": [], "a caption while shards are rewritten": []}

    def measure(label, action):
        page.wait_for_timeout(300)
        runs[label].append(page.evaluate(script.replace("ACTION", action)))

    add_caption = "save('a', {id: details.image.image_id, field: 'caption', new: `Benchmark ${changes.length}.`})"
    try:
        for image_id in ids:
            page.evaluate("(id) => go({q: null, id})", image_id)
            measure("a caption", add_caption)
            if page.locator(".entry").count():
                measure("a box dropped", "decide([{id: details.image.objects[0].region_id}], 'drop')")
        # The worst case: a save that is the first touch of the page after a pause.
        for extra in (150, 300, 600):
            page.wait_for_timeout(IDLE_SECONDS * 1000 - 300 + extra)
            measure("a caption while shards are rewritten", add_caption)
    finally:
        while page.evaluate("changes.length"):
            measure("undo", "undo()")
    for label, seconds in runs.items():
        report(f"Chromium, saved and shown: {label}", seconds)


def by_scanning(root, words):
    """The same search without the viewer's index: Arrow's regular expressions, on captions already in memory."""
    import pyarrow.compute as pc

    folder = read_folder(root)
    shards = [shard for config in ("image", "region") for _, shard in folder.manifest.shards(config)]
    captions = [pc.list_flatten(folder.read(shard.file, ["captions"])["captions"]) for shard in shards]

    def scan(word):
        return [pc.match_substring_regex(own, rf"\b{word}", ignore_case=True) for own in captions]

    runs = [timed(scan, word)[0] for word in words[:3]]
    report("for comparison, scanning for one word", runs, f"{sum(map(len, captions)):,} captions")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--edit", action="store_true", help="also time edits, which are undone afterwards")
    parser.add_argument("--scan", action="store_true", help="also time a search without the index")
    options = parser.parse_args()
    root = options.root
    started = time.perf_counter()
    command = [sys.executable, "-m", "mircaps_cli", "view", "--no-browser", "--root", root]
    command += ["--read-only"] * (not options.edit)
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        url = process.stdout.readline().split()[-1]
        words = over_http(url, started)
        if shutil.which("chromium"):
            with suppress(ImportError):
                in_browser(url, words, options.edit)
    finally:
        process.send_signal(signal.SIGTERM)
    usage = os.wait4(process.pid, 0)[2]
    print(f"{'peak memory of the viewer':<64} {usage.ru_maxrss / 1000:7.0f} MB")
    if options.scan:
        by_scanning(root, words)


if __name__ == "__main__":
    main()
