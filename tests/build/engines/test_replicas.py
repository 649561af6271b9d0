import itertools
import threading
from collections import Counter

import pytest
from PIL import Image

from mircaps_build import caption
from mircaps_build.engines import Request, endpoint, is_this_machine
from mircaps_build.engines.endpoint import EndpointEngine
from mircaps_core.errors import MircapsError
from tests.build.captioning.scripted import good, is_question
from tests.build.engines.jobs import ask, rounds_job
from tests.builders import add_street, mircaps
from tests.standins.chat_server import ChatServer, Fault

IMAGES = [Image.new("RGB", (40 + index, 40)) for index in range(20)]
ROUNDS = [Request("a"), Request("b"), Request("c")], [Request("d")]
EXPECTED = [[f"{prompt} {image.width}" for prompt in "abcd"] for image in IMAGES]


def echo(call):
    return f"{call.prompt} {call.image.width}"


def engine_of(*servers, **options):
    return EndpointEngine([each.url for each in servers], **{"first_pause": 0, "concurrency": 2, **options})


def texts(replies):
    return [[reply.text for reply in each] for each in replies]


def widths(server):
    return Counter(call.image.width for call in server.calls)


def test_all_requests_about_an_image_go_to_one_replica_even_from_separate_jobs():
    with ChatServer(echo) as one, ChatServer(echo) as other:
        replies = ask(engine_of(one, other), IMAGES + IMAGES[::-1], *ROUNDS)

    assert texts(replies) == EXPECTED + EXPECTED[::-1]
    assert set(widths(one).values()) == set(widths(other).values()) == {8}
    assert max(one.most_at_once, other.most_at_once) <= 2


def test_a_stalled_replica_holds_back_only_its_own_images():
    released = threading.Event()
    with ChatServer(lambda call: released.wait(30) and echo(call)) as slow, ChatServer(echo) as fast:
        results = engine_of(slow, fast).run(rounds_job(at, each, *ROUNDS) for at, each in enumerate(IMAGES))
        list(itertools.islice(results, 18))
        stalled = len(slow.calls)
        released.set()

        assert (stalled, len(list(results)), len(widths(fast))) == (2, 2, 18)


def test_the_images_of_a_replica_that_dies_move_to_the_other(caplog):
    calls = itertools.count()
    with ChatServer(lambda call: echo(call) if next(calls) < 1 else Fault(0)) as dying, ChatServer(echo) as other:
        replies = ask(engine_of(dying, other), IMAGES, *ROUNDS)

    assert texts(replies) == EXPECTED
    assert caplog.text.count(f"{dying.url} does not answer") == 1


def test_a_request_that_a_living_replica_refuses_fails_alone(caplog):
    def respond(call):
        return Fault(400) if echo(call) == "b 43" else echo(call)

    with ChatServer(respond) as one, ChatServer(respond) as other:
        replies = ask(engine_of(one, other), IMAGES, *ROUNDS)

    assert [(at, reply.finish) for at, each in enumerate(replies) for reply in each if reply.error] == [(3, "error")]
    assert not caplog.text


def test_a_replica_that_answers_again_is_taken_back(monkeypatch):
    monkeypatch.setattr(endpoint, "_SECONDS_BETWEEN_HEALTH_CHECKS", 0.01)
    calls, served = itertools.count(), threading.Event()

    def recovering(call):
        if next(calls) < 30:
            return Fault(503)
        if call.prompt == "a":
            served.set()
        return echo(call)

    numbers = itertools.takewhile(lambda _: not served.is_set(), range(5000))
    with ChatServer(recovering) as one, ChatServer(echo) as other:
        jobs = (rounds_job(at, Image.new("RGB", (40 + at % 100, 40 + at // 100)), ROUNDS[0][:1]) for at in numbers)
        results = list(engine_of(one, other).run(jobs))

    assert served.is_set() and not any(reply.error for _, (reply,) in results)


def test_the_run_stops_when_the_last_replica_dies():
    with (
        ChatServer(lambda _: Fault(0)) as one,
        ChatServer(lambda _: Fault(503)) as other,
        pytest.raises(MircapsError, match="answers no request"),
    ):
        ask(engine_of(one, other), IMAGES, *ROUNDS)


def test_a_replica_that_is_down_at_the_start_is_named_and_left_out(caplog):
    with ChatServer(echo) as other:
        with ChatServer(echo) as gone:
            pass
        replies = ask(engine_of(gone, other), IMAGES, *ROUNDS)

    assert texts(replies) == EXPECTED and gone.url in caplog.text


@pytest.mark.parametrize("model", [None, "large"])
def test_replicas_of_different_models_are_refused(model):
    with (
        ChatServer(echo, ["large"]) as one,
        ChatServer(echo, ["small"]) as other,
        pytest.raises(MircapsError, match=r"same model.*offers large.*offers small"),
    ):
        engine_of(one, other, model=model)


def test_one_replica_on_another_machine_is_enough_to_withhold_restricted_images():
    assert is_this_machine(["http://127.0.0.1:8000", "http://[::1]:8001"])
    assert not is_this_machine(["http://127.0.0.1:8000", "http://gpu.invalid:8000"])


def test_the_option_may_be_repeated(root, tmp_path):
    add_street(tmp_path / "in", count=2)
    with ChatServer(good) as one, ChatServer(good) as other:
        done = mircaps("caption", "--endpoint", one.url, "--endpoint", other.url, "--yes")
        again = caption(endpoint=one.url)

    assert (done.returncode, again.already_done) == (0, 4)
    assert one.calls and other.calls


def test_the_writers_replicas_and_the_verifier_do_not_learn_each_others_key(root, tmp_path, monkeypatch):
    add_street(tmp_path / "in", count=1)
    monkeypatch.setenv("MIRCAPS_API_KEY", "writer")
    monkeypatch.setenv("MIRCAPS_VERIFIER_API_KEY", "verifier")
    with ChatServer(good) as one, ChatServer(good) as other, ChatServer(good) as verifier:
        caption(endpoint=[one.url, other.url], verifier_endpoint=verifier.url, yes=True)

    sent = {(is_question(call), call.headers["Authorization"]) for call in one.calls + other.calls + verifier.calls}
    assert sent == {(False, "Bearer writer"), (True, "Bearer verifier")}
