"""Each writing command is killed, meets a full disk and meets a second writer, at seeded points.

MIRCAPS_FAULT_POINTS is the number of points for each command and fault, and MIRCAPS_FAULT_SEED chooses them.
"""

import os
import random
import re
import signal

import pytest
import typer

from mircaps_cli.main import app
from tests.faults.commands import CASES, PAIRS, READ_ONLY, WEAK_POINTS
from tests.faults.processes import FullDisk, Kill, Pause, Process, free_small_disk, run

POINTS = int(os.environ.get("MIRCAPS_FAULT_POINTS", "1"))
SEED = os.environ.get("MIRCAPS_FAULT_SEED", "0")
# A second writer that has not ended by then is waiting for the first, or is slow: both are then left to run.
PATIENCE_SECONDS = 3

pytestmark = pytest.mark.slow
# The scope puts a command's tests side by side, so that one process runs them all and shares the undisturbed run.
each_case = pytest.mark.parametrize("name", CASES, scope="module")


def points(bench, case, dice):
    count = len(bench.undisturbed(case.start, case.line).operations)
    return dice.sample(range(count), min(POINTS, count))


def some_bytes(dice):
    return int(2 ** dice.uniform(0, 14))


def assert_whole(bench, states, where):
    """Each loader gives each source as it was before or after. `fetch` commits a source at a time."""
    for loader, sources in bench.loaded().items():
        for source in {*sources, *states[0][loader]}:
            assert sources.get(source) in [state[loader].get(source) for state in states], (where, loader, source)


def assert_rerun_ends_alike(bench, case, result, where):
    ended = run(bench.arguments(case.line))
    assert ended.code == 0 or case.is_done(ended), (where, ended.output)
    assert differences(bench.result(), result) == [], where


def differences(found, expected):
    return sorted(name for name in found.keys() | expected.keys() if found.get(name) != expected.get(name))


def try_kills(bench, case, *kills, then_clean=False):
    states, operations, result = bench.undisturbed(case.start, case.line)
    bench.reset(case.start)
    where = kills, then_clean, operations[kills[0].at]
    for kill in kills:
        ended = run(bench.arguments(case.line), kill)
        assert ended.code in (0, -signal.SIGKILL, -signal.SIGXFSZ) or case.is_done(ended), (where, ended.output)
        assert_whole(bench, states, where)
    # After `clean` there is nothing to undo.
    if then_clean and not case.line.startswith("undo") and (bench.root / "manifest.json").exists():
        # It commits what models had finished, so the rows may then lie between the two states.
        cleaned = run(["clean"])
        assert cleaned.code == 0 or case.start == "damaged", (where, cleaned.output)
    assert_rerun_ends_alike(bench, case, result, where)


def try_full_disk(bench, case, fault):
    states, operations, result = bench.undisturbed(case.start, case.line)
    bench.reset(case.start)
    ended, where = run(bench.arguments(case.line), fault), (fault, operations[fault.at])
    free_small_disk()
    assert "Traceback" not in ended.output, (where, ended.output)
    assert_whole(bench, states, where)
    if ended.code == 0:
        assert differences(bench.result(), result) == [], where
    else:
        assert re.search("(disk|free).* Free ", ended.output), (where, ended.output)
        assert_rerun_ends_alike(bench, case, result, where)


def try_second_writer(bench, case, pause, other=None):
    """The first command stands still while readers load and the second runs. The end is that of one after the other."""
    orders = [[case.line, other.line], [other.line, case.line]] if other else [[case.line]]
    serial = [bench.undisturbed(case.start, *lines) for lines in orders]
    states, other = [state for each in serial for state in each.states], other or case
    where = pause, other.line, bench.undisturbed(case.start, case.line).operations[pause.at]
    bench.reset(case.start)
    first = Process(bench.arguments(case.line), pause)
    try:
        first.wait()
        assert_whole(bench, states, where)
        second = Process(bench.arguments(other.line))
        second.wait(PATIENCE_SECONDS)
    finally:
        ends = [(case, first.finish())]
    ends.append((other, second.finish()))

    assert_whole(bench, states, where)
    for own, ended in ends:
        if "Another mircaps command" in ended.output:
            assert ended.code != 0
            ended = run(bench.arguments(own.line))
        assert ended.code == 0 or own.is_done(ended) or "Give --overwrite" in ended.output, (where, ended.output)
    found = bench.result()
    assert min((differences(found, each.result) for each in serial), key=len) == [], where


def test_every_command_is_tried_or_only_reads():
    def names(group, prefix=""):
        for name, command in group.commands.items():
            yield from names(command, f"{name} ") if hasattr(command, "commands") else [prefix + name]

    commands = set(names(typer.main.get_command(app)))
    tried = {name for name in commands for case in CASES.values() if f"{case.line} ".startswith(f"{name} ")}
    assert commands - tried == READ_ONLY


@each_case
def test_a_killed_command_leaves_a_whole_state_and_a_rerun_finishes_it(bench, name):
    dice = random.Random(f"{SEED} kill {name}")
    for at in points(bench, CASES[name], dice):
        places = [at, dice.randint(0, at)][: dice.choice([1, 1, 2])]
        kills = [Kill(place, dice.choice([None, some_bytes(dice)])) for place in places]
        try_kills(bench, CASES[name], *kills, then_clean=dice.random() < 0.25)


@each_case
def test_a_full_disk_is_named_and_a_rerun_finishes_the_work(bench, name):
    dice = random.Random(f"{SEED} disk {name}")
    for at in points(bench, CASES[name], dice):
        try_full_disk(bench, CASES[name], FullDisk(at, dice.choice([0, some_bytes(dice)]), dice.random() < 0.3))


@each_case
def test_a_second_writer_is_refused_or_does_no_harm(bench, name):
    for other in [None, *(second for first, second in PAIRS if first == name)]:
        for at in points(bench, CASES[name], random.Random(f"{SEED} pair {name} {other}")):
            try_second_writer(bench, CASES[name], Pause(at), CASES.get(other))


@pytest.mark.parametrize(("name", "pattern", "fault_at"), WEAK_POINTS, ids=[each[0] for each in WEAK_POINTS])
def test_a_fault_at_a_weak_point_does_no_harm(bench, name, pattern, fault_at):
    operations = bench.undisturbed(CASES[name].start, CASES[name].line).operations
    fault = fault_at(max(at for at, operation in enumerate(operations) if re.search(pattern, operation)))
    {Kill: try_kills, FullDisk: try_full_disk, Pause: try_second_writer}[type(fault)](bench, CASES[name], fault)


def test_clean_makes_room_on_the_disk_that_a_command_has_just_filled(bench):
    case = CASES["second add"]
    _, operations, result = bench.undisturbed(case.start, case.line)
    bench.reset(case.start)
    at = next(at for at, operation in enumerate(operations) if "labels/" in operation)
    assert run(bench.arguments(case.line), FullDisk(at)).code == 1

    cleaned = run(["clean"], FullDisk(0, room=1, until_deleted=".parquet"))

    free_small_disk()
    assert cleaned.code == 0, cleaned.output
    assert_rerun_ends_alike(bench, case, result, "after clean")


def test_an_export_stays_whole_while_its_replacement_is_unfinished(bench):
    case = CASES["export --overwrite"]
    operations = bench.undisturbed(case.start, case.line).operations
    bench.reset(case.start)
    before = bench.result()
    at = next(at for at, operation in enumerate(operations) if "meta.json" in operation)

    assert run(bench.arguments(case.line), Kill(at)).code == -signal.SIGKILL
    assert [name for name in differences(bench.result(), before) if not name.startswith("out/.mircaps")] == []
