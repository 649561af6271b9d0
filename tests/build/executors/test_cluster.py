"""On a real Ray cluster of two nodes, with one worker each."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mircaps_assess import assess
from mircaps_build import caption, ground
from mircaps_build.executors import open_executor
from mircaps_core.errors import MircapsError
from mircaps_core.folder.generated import caption_results
from mircaps_core.folder.store import read_folder
from tests.build.captioning.scripted import aspect_of, good
from tests.build.executors.steps import Bulky, Squaring, needs, squares
from tests.build.grounding.stand_ins import add_blocks, good_model, kind_of, packed, write_tiny_sam
from tests.builders import add_street
from tests.standins.chat_server import ChatServer
from tests.standins.clip import write_clip
from tests.standins.cluster import local_cluster, workers_of
from tests.standins.loopback import wait_until

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.slow

WORKERS_KEY, COMMANDS_KEY = "key-of-the-workers", "key-of-the-command"


@pytest.fixture(scope="module")
def cluster():
    with local_cluster([1, 1], MIRCAPS_API_KEY=WORKERS_KEY) as cluster:
        yield cluster


@pytest.fixture
def executor(cluster):
    with open_executor(cluster.address) as executor:
        yield executor


@pytest.fixture
def roots(tmp_path):
    return tmp_path / "alone", tmp_path / "on ray"


def rows_of(root, config):
    return [{name: row[name] for name in row if name not in ("image", "context")} for row in packed(root, config)]


def stored(root, name):
    rows = pa.concat_tables(
        caption_results(read_folder(root), name).rows(["subject", "aspect", "text", "reason", "attempts"])
    )
    return rows.sort_by([("subject", "ascending"), ("aspect", "ascending")]).to_pylist()


def by_the_pixels(call):
    """Captions that differ from image to image, and an aspect that always fails."""
    if aspect_of(call) == "state":
        return "I'm sorry, I can't help with that."
    return good(call).replace("a sticker", f"{sum(call.image.getpixel((1, 1))) + 2} stickers")


def test_captions_are_a_single_process_s_though_workers_are_killed(cluster, tmp_path, roots, monkeypatch):
    monkeypatch.setenv("MIRCAPS_API_KEY", COMMANDS_KEY)
    calls, workers = itertools.count(), []

    def respond(call):
        if next(calls) == 60:
            workers.extend(workers_of(cluster))
            for worker in workers:
                worker.kill()
        return by_the_pixels(call)

    for root in roots:
        add_street(tmp_path / "in", root=root, count=4)
    options = {"use": "replace", "yes": True, "concurrency": 2}
    with ChatServer(by_the_pixels) as first, ChatServer(respond) as second:
        alone = caption(root=roots[0], endpoint=first.url, **options)
        on_ray = caption(root=roots[1], endpoint=second.url, ray=cluster.address, **options)

    assert len(workers) == 2 and len(second.calls) > len(first.calls)
    assert stored(roots[1], on_ray.set_name) == stored(roots[0], alone.set_name)
    assert all(rows_of(roots[1], config) == rows_of(roots[0], config) for config in ("image", "region"))
    assert (on_ray.new_captions, on_ray.rejected, on_ray.missing) == (alone.new_captions, alone.rejected, alone.missing)
    assert alone.new_captions == 48 and alone.missing
    assert {call.headers["Authorization"] for call in second.calls} == {f"Bearer {WORKERS_KEY}"}
    logs = b"".join(path.read_bytes() for path in cluster.directory.rglob("*") if path.is_file())
    assert b"RayWorker" in logs and WORKERS_KEY.encode() not in logs and COMMANDS_KEY.encode() not in logs


def test_a_command_that_is_stopped_leaves_no_worker_and_is_resumed_with_ray_or_without(cluster, tmp_path, roots):
    released, before = threading.Event(), 0

    def logged():
        return sum(path.read_bytes().count(b"\n") for path in roots[1].glob("generated/captions/*/*.results"))

    def until_a_result_is_logged(call):
        if logged() > before:
            released.wait()
        return good(call)

    for root in roots:
        add_street(tmp_path / "in", root=root, count=20)
    with ChatServer(until_a_result_is_logged) as server:
        options = ["--endpoint", server.url, "--model", "stand-in", "--concurrency", "2", "--root", roots[1], "-y"]
        command = [sys.executable, "-m", "mircaps_cli", "caption", "--no-verify", "--ray", cluster.address, *options]
        # A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
        heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        for stop, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
            before = logged()
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as process:
                try:
                    wait_until(lambda least=before: process.poll() is not None or logged() > least, seconds=180)
                    process.send_signal(stop)
                    assert "Traceback" not in process.communicate(timeout=60)[1]
                    assert process.returncode == status
                    wait_until(lambda: not workers_of(cluster), seconds=90)
                finally:
                    process.kill()
        released.set()
        resumed, alone = (caption(root=root, endpoint=server.url, verify=False) for root in roots[::-1])

    assert 2 <= resumed.already_done < 40
    assert stored(roots[1], resumed.set_name) == stored(roots[0], alone.set_name)


def test_grounding_is_a_single_process_s(cluster, tmp_path, roots):
    pytest.importorskip("transformers")
    segmenter = str(write_tiny_sam(tmp_path / "sam"))

    def respond(call):
        return good_model(call) + " It carries a unicorn." * (kind_of(call) == "detail")

    for root in roots:
        add_blocks(tmp_path / "in", root, seeds=range(4))
        add_blocks(tmp_path / "copy", root, ["red", "yellow"], name="copy", seeds=[0])
    with ChatServer(respond) as server:
        options = {"endpoint": server.url, "model": "stand-in", "segmenter": segmenter, "concurrency": 4}
        alone = ground(root=roots[0], **options)
        on_ray = ground(root=roots[1], ray=cluster.address, **options)

    assert rows_of(roots[1], "grounded") == rows_of(roots[0], "grounded")
    assert (on_ray.made, on_ray.rejected, on_ray.missing) == (alone.made, alone.rejected, alone.missing)
    assert alone.masks and alone.descriptions and alone.made["scenes"] == 5 and alone.rejected


def test_an_assessment_is_a_single_process_s(cluster, tmp_path, roots):
    pytest.importorskip("transformers")
    model = str(write_clip(tmp_path / "clip", ["The red car of the person."]))
    for root in roots:
        add_street(tmp_path / "in", root=root)
        next(root.glob("datasets/*/images/p3.jpg")).write_bytes(b"damaged")

    alone, on_ray = assess(roots[0], clip_model=model), assess(roots[1], clip_model=model, ray=cluster.address)

    assert on_ray.assessment.overall.measures == alone.assessment.overall.measures
    assert on_ray.assessment.corrupted == alone.assessment.corrupted != {}
    ours, theirs = (pq.read_table(each.report.with_name("clip_scores.parquet")) for each in (on_ray, alone))
    assert len(ours) == 33 and ours.drop_columns("score") == theirs.drop_columns("score")
    assert ours["score"].to_pylist() == pytest.approx(theirs["score"].to_pylist(), abs=1e-3)


def test_another_takes_over_from_a_worker_that_freezes(executor, caplog, monkeypatch):
    monkeypatch.setattr("mircaps_build.executors.actors._SECONDS_OF_SILENCE", 3)

    def freeze_the_first(results):
        if len(results) == 1:
            os.kill(frozen.setdefault("process", results[0].process), signal.SIGSTOP)

    frozen = {}
    try:
        with executor.start(Squaring(seconds_an_item=0.01), needs()) as workers:
            squares(workers, range(200), freeze_the_first)
    finally:
        with suppress(ProcessLookupError):
            os.kill(frozen["process"], signal.SIGKILL)

    assert "has been lost" in caplog.text


def test_gpus_get_a_worker_each_and_machines_may_join_and_leave(cluster, executor, caplog, monkeypatch):
    monkeypatch.setattr("mircaps_build.executors.actors._SECONDS_OF_SILENCE", 8)
    nodes, processes = [cluster.add(1, num_gpus=1)], []

    def change_the_cluster(results):
        if results[-1].process not in processes:
            processes.append(results[-1].process)
            if len(processes) == 1:
                nodes.append(cluster.add(1, num_gpus=1))
            else:
                cluster.remove_node(nodes.pop(0))

    try:
        with executor.start(Squaring(seconds_an_item=0.05), needs()) as workers:
            until_one_has_left = itertools.takewhile(lambda _: len(processes) < 2, range(5000))
            results = squares(workers, until_one_has_left, change_the_cluster)
    finally:
        for node in nodes:
            cluster.remove_node(node)

    assert len(processes) == 2 and "has been lost" in caplog.text
    assert {(each.gpu, each.threads) for each in results} == {("0", 1)}


def test_a_worker_that_cannot_see_the_folder_says_so_and_frees_its_place(executor):
    unseen = needs(items=1, paths=[Path("/no/such/folder")])

    with pytest.raises(MircapsError, match=r"(?s)A worker on .*/no/such/folder cannot be read.*shared storage"):
        executor.start(Squaring(), unseen).__enter__()

    wait_until(lambda: ray.available_resources().get("CPU") == 2, seconds=90)


def test_a_server_may_name_its_model_after_a_folder_that_no_worker_has(cluster, root, tmp_path):
    add_street(tmp_path / "in", count=1)
    (weights := tmp_path / "weights").mkdir()

    def hide_from_the_workers(line):
        if "Ray worker" in line:
            weights.rmdir()

    with ChatServer(good, [str(weights)]) as server:
        summary = caption(endpoint=server.url, ray=cluster.address, yes=True, announce=hide_from_the_workers)

    assert summary.new_captions == 14 and not weights.exists()


def test_large_items_are_not_all_kept_on_the_commands_machine(executor):
    wait_until(lambda: ray.available_resources().get("CPU") == 2, seconds=90)

    with executor.start(Squaring(seconds_an_item=0.1), needs()) as workers:
        results = squares(workers, map(Bulky, range(12)))

    assert len({each.process for each in results}) == 2


def test_work_goes_on_in_the_room_that_another_job_leaves(executor):
    other_job = ray.util.placement_group([{"CPU": 1}])
    assert other_job.wait(60)

    with executor.start(Squaring(), needs()) as workers:
        results = squares(workers, range(40))

    assert len({each.process for each in results}) == 1


def test_an_item_that_kills_every_worker_is_not_tried_for_ever(executor, monkeypatch):
    monkeypatch.setattr("mircaps_build.executors.actors._MOST_RESTARTS_IN_VAIN", 0)

    with (
        pytest.raises(MircapsError, match="could not keep a worker"),
        executor.start(Squaring(fatal=0), needs(1)) as one,
    ):
        squares(one, [0])


def test_a_gpu_that_never_comes_is_not_waited_for(cluster, root, tmp_path, monkeypatch):
    monkeypatch.setattr("mircaps_build.executors.actors._SECONDS_OF_PATIENCE", 1)
    add_street(tmp_path / "in", count=1)

    for model in (None, "a/model"):
        with pytest.raises(MircapsError, match="no room for a worker with a GPU"):
            caption(ray=cluster.address, device="cuda", model=model)
    assert not ray.is_initialized()


@pytest.mark.parametrize(
    ("address", "device", "message"),
    [
        ("local", None, "neither `auto` nor HOST:PORT"),
        ("ray://127.0.0.1:10001", None, "neither `auto` nor HOST:PORT"),
        ("127.0.0.1:{closed}", None, "(?s)No Ray cluster could be joined.*ray start --head"),
        ("auto", "cuda:1", "Ray assigns the GPUs"),
    ],
)
def test_what_cannot_be_joined_is_refused_before_the_folder_is_opened(root, address, device, message):
    with socket.socket() as unheard, pytest.raises(MircapsError, match=message):
        unheard.bind(("127.0.0.1", 0))
        caption(ray=address.format(closed=unheard.getsockname()[1]), device=device)


def test_without_the_extra_each_command_gives_the_install_command(root, tmp_path, monkeypatch):
    add_street(tmp_path / "in", count=1)
    monkeypatch.setitem(sys.modules, "ray", None)

    for command in (caption, ground, partial(assess, clip=False)):
        with pytest.raises(MircapsError, match='ray extra: pip install "ray'):
            command(ray="auto")
