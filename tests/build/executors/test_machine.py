"""A process for each GPU, on a machine that is told that it has some. The models then run on its CPU."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest

from mircaps_build import caption
from mircaps_build.executors import machine, open_executor
from mircaps_build.executors.machine import Machine
from mircaps_core.errors import MircapsError
from mircaps_core.folder.generated import caption_results
from mircaps_core.folder.store import read_folder
from mircaps_core.parallel import core_count
from tests.build.executors.steps import Squaring, needs, squares
from tests.builders import add_street, write


@pytest.fixture
def gpus(monkeypatch):
    names = ["4", "7"]
    monkeypatch.setattr(machine, "visible_gpus", lambda: names)
    return names


def test_each_gpu_gets_a_process_whose_batches_stay_full_from_shard_to_shard(gpus):
    lines, opened = [], []

    with Machine().start(Squaring(seconds_an_item=0.001), needs(), lines.append, opened.append) as workers:
        results = squares(workers, range(600))

    assert {(each.gpu, each.threads) for each in results} == {(gpu, min(12, core_count() // 2 or 1)) for gpu in gpus}
    assert {each.process for each in results} == set(opened)
    assert max(each.runs for each in results) < 10, "of 300 shards"
    assert lines == ["Starting a process on each of 2 GPUs.", "Squaring."]
    for process in opened:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.parametrize(("device", "asked"), [("cuda", needs()), (None, needs(gpu=False)), (None, needs(items=1))])
def test_a_chosen_device_a_server_or_one_item_keeps_the_work_in_this_process(gpus, device, asked):
    with open_executor(device=device) as executor, executor.start(Squaring(), asked) as workers:
        assert squares(workers, [3])[0].process == os.getpid()


def test_a_trials_first_items_warm_every_worker_up_though_one_is_a_crowd(gpus):
    crowd_last = replace(needs(), batch=(192, 192), weigh=lambda item: 300 if item else 2)

    with Machine().start(Squaring(), crowd_last) as workers:
        assert {each.gpu for each in squares(workers, range(2))} == set(gpus)


def test_the_others_go_on_when_a_gpu_is_too_small_or_its_process_is_killed(gpus, caplog):
    gpus.append("small")

    def kill_the_first(results):
        if len(results) == 1:
            os.kill(results[0].process, signal.SIGKILL)

    with Machine().start(Squaring(unfit=("small",), seconds_an_item=0.001), needs()) as workers:
        squares(workers, range(400), kill_the_first)

    assert workers.count == 1
    assert "without GPU small" in caplog.text and "do not fit" in caplog.text and "status -9" in caplog.text


def test_a_model_that_fits_no_gpu_fails_as_it_does_on_one(gpus):
    with pytest.raises(MircapsError, match="The weights do not fit"):
        Machine().start(Squaring(unfit=tuple(gpus)), needs()).__enter__()


def test_an_error_that_is_no_exception_ends_the_run(gpus):
    """A panic in a library written in Rust, such as tokenizers, is one."""
    step = Squaring(raising=BaseException("a panic"))

    with pytest.raises(RuntimeError, match="a panic"), Machine().start(step, needs()) as workers:
        squares(workers, range(4))


def test_a_worker_with_other_code_is_refused(gpus, monkeypatch):
    monkeypatch.setattr("mircaps_build.executors.pool.code_digest", lambda: "another commit's")

    with pytest.raises(MircapsError, match="Install the same release or commit"):
        Machine().start(Squaring(), needs()).__enter__()


def test_a_script_needs_no_main_guard_imports_no_ray_and_leaves_no_worker_when_killed(tmp_path):
    script = f"""
import os, sys
sys.path.append({str(Path(__file__).parents[3])!r})
from mircaps_build.executors import machine
from tests.build.executors.steps import Squaring, needs
machine.visible_gpus = lambda: ["0", "1"]
print("ray" in sys.modules, flush=True)
with machine.Machine().start(Squaring(seconds_an_item=1), needs()) as workers:
    workers.run(range(10_000), lambda *_: os.kill(os.getpid(), 9), print)
"""
    # Workers share the script's standard error, so this returns only once they too have ended.
    command = [sys.executable, write(tmp_path, {"script.py": script}) / "script.py"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)

    assert (ended.returncode, ended.stdout) == (-9, "False\n")
    assert "Traceback" not in ended.stderr


@pytest.mark.slow
def test_a_model_on_two_gpus_writes_what_it_does_on_one(gpus, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    from tests.build.engines.tiny_models import tiny

    monkeypatch.chdir(tmp_path)
    for part in tiny("idefics3"):
        part.save_pretrained("model")
    write(".", {"recipe.toml": 'max_new_tokens = 6\n[aspects.look]\nprompt = "Describe the {name}."'})

    def answers(root, **options):
        add_street("in", root=root, count=3)
        lines = []
        summary = caption(
            model="model", recipe="recipe.toml", dtype="float32", root=root, announce=lines.append, **options
        )
        rows = pa.concat_tables(
            caption_results(read_folder(root), summary.set_name).rows(["subject", "text", "detail", "sampling"])
        )
        return rows.sort_by("subject").to_pylist(), "2 GPUs" in "".join(lines)

    (several, spread), (one, spread_too) = answers("several"), answers("one", device="cpu")

    assert (spread, spread_too) == (True, False)
    assert several == one and len({row["text"] or row["detail"] for row in one}) > 3


def test_visible_gpus_keep_the_names_that_the_environment_gives_them(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torch").cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    unnamed = machine.visible_gpus()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-8932f937,-1")

    assert (unnamed, machine.visible_gpus()) == (["0", "1"], ["5", "GPU-8932f937"])
