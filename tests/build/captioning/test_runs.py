"""Sets, resuming, estimates, and where images may go."""

import dataclasses
import subprocess
import sys
import threading

import pytest

from mircaps import edit, sets
from mircaps_build import use_caption_set
from mircaps_build.runs import restricted, runner
from mircaps_core.errors import MircapsError
from mircaps_core.folder.clean import clean, remove
from mircaps_core.folder.verify import verify
from tests.build.captioning.scripted import aspect_of, but, good, is_question
from tests.builders import add_street, mircaps, write
from tests.standins.chat_server import ChatServer, Fault


def origins(captions):
    return {row["origin"].removeprefix("model:") for row in captions}


def files_in(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def dies_after(images):
    """A server that refuses access once it has seen this many images, which ends a run at once."""
    seen = set()
    return lambda call: Fault(401) if seen.add(call.image_url) or len(seen) > images else good(call)


def test_a_finished_run_asks_nothing_and_changes_nothing(root, add_cars, run, server):
    add_cars(count=2)
    run(but("detail", "The car is red."))
    before = files_in(root)

    summary = run()

    assert (server.calls, summary.already_done, files_in(root)) == ([], 4, before)


@pytest.mark.parametrize("fault", [Fault(404), "I cannot help with that."])
def test_a_rerun_asks_only_for_what_failed(add_cars, run, server, shown, fault):
    add_cars()
    assert run(but("colour", fault), level="image").failed == 1

    summary = run(level="image")

    assert [aspect_of(call) for call in server.calls if not is_question(call)] == ["colour"]
    assert (summary.missing, shown()[2]["text"], len(shown())) == ({}, "The car is red.", 7)


def test_a_caption_that_could_not_be_checked_is_not_kept(add_cars, run, shown):
    add_cars()

    summary = run(lambda call: "Perhaps" if is_question(call) else good(call), level="image")

    assert (shown(), summary.failed) == ([], 7)
    assert "neither Yes nor No" in summary.last_error


def test_a_kill_loses_only_what_was_in_flight_even_if_clean_follows(root, add_cars, run, server, shown):
    add_cars(count=12)
    seen, stalled, over = set(), threading.Event(), threading.Event()

    def stall(call):
        seen.add(call.image_url)
        if len(seen) > 6:
            stalled.set()
            over.wait(20)
            return Fault(0)
        return good(call)

    server.respond = stall
    arguments = ["caption", "--endpoint", server.url, "--level", "image", "--concurrency", "1"]
    with subprocess.Popen([sys.executable, "-m", "mircaps_cli", *arguments], stdout=subprocess.DEVNULL) as process:
        assert stalled.wait(30)
        process.kill()
    over.set()
    (log,) = root.glob("generated/captions/*/*.results")
    log.write_bytes(log.read_bytes() + b'[{"subject": 12')
    clean()

    assert sets().sets[0].captions == 6 * 7
    assert run(level="image").images == 6
    assert (len(shown()), verify().problems, list(root.rglob("*.results"))) == (12 * 7, [], [])


def test_a_log_that_outlives_its_folding_adds_nothing(root, add_cars, run, shown):
    add_cars(count=3)
    with pytest.raises(MircapsError, match="refused access"):
        run(dies_after(2), level="image", concurrency=1)
    (log,) = root.glob("generated/captions/*/*.results")
    content = log.read_bytes()
    run(level="image")

    log.write_bytes(content)

    assert (run(level="image").caption_set.captions, len(shown())) == (21, 21)


def test_captions_survive_remove_and_come_back_under_another_name(add_cars, run, server, shown):
    add_cars()
    run()
    remove("cars")
    clean()
    add_cars("again")

    run()

    assert (server.calls, len(shown("again", "region"))) == ([], 7)


def test_purge_takes_logged_captions_too(root, add_cars, run):
    add_cars(count=3)
    with pytest.raises(MircapsError):
        run(dies_after(2), level="image", concurrency=1)

    assert remove("cars", purge=True).purged == 14
    clean()

    assert not files_in(root / "generated")


def test_a_source_that_is_already_out_can_be_purged(add_cars, run, shown):
    add_cars(count=2)
    add_cars("copy")
    run(level="image")
    remove("cars")

    assert (
        "cars was already out.\nPurged its edits and 7 generated rows." in mircaps("remove", "cars", "--purge").stdout
    )
    assert (sets().sets[0].captions, len(shown("copy"))) == (7, 7)


def test_a_purge_after_clean_says_what_to_do(add_cars, run):
    add_cars()
    run(level="image")
    remove("cars")
    clean()

    with pytest.raises(MircapsError, match="Add or fetch it again"):
        remove("cars", purge=True)
    with pytest.raises(MircapsError, match="no source named"):
        remove("cras", purge=True)
    assert sets().sets[0].captions == 7


def test_an_image_in_two_sources_is_described_once(add_cars, run, shown):
    add_cars()
    add_cars("copy")

    assert run().new_captions == 14
    assert len(shown("copy")) == len(shown("cars")) == 7


def test_a_set_waits_for_a_choice_where_there_are_other_captions(root, run, shown):
    add_street("in", count=1)
    own = shown("street"), shown("street", "region")

    name = run().set_name
    assert (shown("street"), shown("street", "region")) == own

    use_caption_set(name, "replace")
    # The car's box is too small to describe, so it keeps its own caption.
    assert (origins(shown("street")), len(shown("street", "region"))) == ({"stand-in"}, 1 + 7)

    assert use_caption_set(name, "off").captions == 14
    assert (shown("street"), shown("street", "region")) == own


@pytest.mark.parametrize("use", [None, "fill"])
def test_a_set_steps_back_only_where_another_caption_arrives(add_cars, run, shown, use):
    add_cars(count=2)
    run(level="image", use=use)

    add_cars(count=2, captions=write(".", {"own.csv": "file_name,caption\np0.jpg,My own car."}) / "own.csv")

    assert (len(shown()), sets().sets[0].sources["cars"].use) == (1 + 7, "fill")
    assert (run(level="image").caption_set.captions, len(shown())) == (14, 1 + 7)


def test_fill_describes_only_the_gaps(root, add_cars, run, shown):
    add_street("in", "cars", count=2, first_seed=5, prefix="old")
    add_cars()

    summary = run(level="image", use="fill")

    assert (summary.images, len(shown())) == (1, 2 + 7)


def test_fill_asks_for_nothing_that_would_lie_under_a_dropped_caption(root, run, server):
    add_street("in", count=1)
    edit([{"id": "street/p0", "field": "caption", "old": "A street called p0."}])

    assert (run(use="fill").images, server.calls) == (0, [])


def test_a_second_set_destroys_none_and_the_latest_choice_wins(add_cars, run, shown):
    add_cars()
    first, second = (run(level="image", model=model).set_name for model in ("first", "/home/me/second"))
    assert origins(shown()) == {"first"}

    for name, origin in ((second, "second"), (first, "first"), (second, "second")):
        use_caption_set(name, "replace")
        assert origins(shown()) == {origin}


def test_a_set_that_was_put_out_of_use_stays_out(add_cars, run, shown):
    add_cars()
    use_caption_set(run(level="image").set_name, "off")

    run()

    assert shown() == []


def test_a_named_set_refuses_other_settings(add_cars, run):
    add_cars()
    run(level="image", set_name="mine")

    with pytest.raises(MircapsError, match="verifier stand-in, not None"):
        run(set_name="mine", verify=False)
    with pytest.raises(MircapsError, match="cannot name a set"):
        run(set_name="../mine")


def test_limit_takes_from_each_source_and_a_higher_one_goes_on(add_cars, run, shown):
    add_cars(count=3)
    add_cars("more", count=3, seed=10)

    assert run(limit=3, level="image").images == 3
    assert (len(shown()), len(shown("more"))) == (14, 7)
    assert run(limit=4, level="image").images == 1
    assert run(level="image", sources="more").images == 1


def test_a_dry_run_counts_and_estimates_but_stores_nothing(root, add_cars, run, server, monkeypatch):
    add_cars(count=6)
    before = files_in(root)
    monkeypatch.setattr(runner, "_SECONDS_OF_A_FAIR_BATCH", 0)

    summary = run(dry_run=True)

    assert (summary.images, summary.boxes, summary.most_captions, files_in(root)) == (6, 6, 84, before)
    assert summary.estimated_seconds > 0
    assert len({call.image_url for call in server.calls}) <= 5


def test_a_long_run_asks_first_and_keeps_its_trial(add_cars, run, monkeypatch):
    add_cars(count=12)
    monkeypatch.setattr(runner, "_SECONDS_OF_A_FAIR_BATCH", 0)
    monkeypatch.setattr(runner, "LONG_RUN_SECONDS", 0)
    questions = []

    for confirm in (None, questions.append):
        with pytest.raises(MircapsError, match="--yes"):
            run(level="image", verify=False, confirm=confirm)

    assert "will take about" in questions[0]
    assert run(level="image", verify=False, yes=True).images == 2


@pytest.fixture
def far(monkeypatch):
    """The stand-in passes for a server on another machine."""
    monkeypatch.setattr(restricted, "is_this_machine", lambda _: False)


def test_restricted_images_and_their_copies_go_to_another_machine_only_if_asked(add_cars, run, server, far):
    add_cars("closed", license="CC-BY-NC-4.0")
    add_cars("unknown", seed=5)
    with pytest.raises(MircapsError, match="--send-restricted"):
        run(dry_run=True)
    assert server.calls == []
    add_cars("open", count=2, license="CC0-1.0")

    summary = run(level="image")

    assert len({call.image_url for call in server.calls}) == 1
    assert summary.left_out == {f"image skipped: {restricted.WITHHELD}": 3}
    assert run(level="image", send_restricted=True).images == 2


def test_a_verifier_on_another_machine_counts_too(root, add_cars):
    from mircaps_build import ModelOptions
    from mircaps_core.folder.commit import open_folder

    add_cars()
    near = ModelOptions(endpoint="http://localhost:8000/v1")
    far = dataclasses.replace(near, verifier_endpoint="https://gpu.example/v1")

    assert [len(restricted.withheld_hashes(open_folder(root), options)) for options in (near, far)] == [0, 1]


def test_each_server_gets_only_its_own_key(add_cars, run, server, monkeypatch):
    add_cars()
    monkeypatch.setenv("MIRCAPS_API_KEY", "writer")
    monkeypatch.setenv("MIRCAPS_VERIFIER_API_KEY", "judge")

    with ChatServer(good) as judge:
        run(level="image", verifier_endpoint=judge.url)

    keys = [{call.headers["Authorization"] for call in each.calls} for each in (server, judge)]
    assert keys == [{"Bearer writer"}, {"Bearer judge"}]


def test_a_missing_image_is_reported_without_its_path(root, add_cars, run):
    add_cars()
    next(root.glob("datasets/*/images/*")).unlink()

    report = run(level="image").report.read_text()

    assert ("cars/p0" in report, "No such file" in report, str(root) in report) == (True, True, False)


def test_a_run_whose_captions_were_all_dropped_fails(add_cars, server):
    add_cars()
    server.respond = lambda call: "No" if is_question(call) else good(call)

    result = mircaps("caption", "--endpoint", server.url, "--level", "image")

    assert (result.returncode, "nothing usable" in result.stderr) == (1, True)


def test_the_commands_as_a_user_runs_them(root, server):
    add_street("in", count=1)
    server.respond = but("colour", Fault(404))

    failed = mircaps("caption", "--endpoint", server.url, "--set", "mine")
    used = mircaps("sets", "mine", "--use", "replace")

    assert (failed.returncode, "status 404" in failed.stderr) == (1, True)
    assert failed.stdout.startswith("Model: stand-in. To describe: 1 image, 1 box.")
    assert "mircaps sets mine --use" in failed.stdout
    assert "street: 6 captions, 6 region captions; replaces other captions" in used.stdout
