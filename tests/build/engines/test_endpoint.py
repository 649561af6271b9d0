import math
import subprocess
import sys
import threading

import pytest
from PIL import Image

from mircaps_build.engines import Request, Sampling, YesNo, is_this_machine, open_engine
from mircaps_build.engines.endpoint import EndpointEngine
from mircaps_core.errors import MircapsError
from tests.build.engines.jobs import ask, rounds_job
from tests.standins.chat_server import Answer, ChatServer, Fault

IMAGE = Image.new("RGB", (64, 48), "red")
HELLO = [Request("Hello")]


def engine_of(server, **options):
    return EndpointEngine(server.url, **{"first_pause": 0, "concurrency": 4, **options})


def one_reply(respond, request):
    with ChatServer(respond) as server:
        ((reply,),) = ask(engine_of(server), [IMAGE], [request])
    return reply, server.calls


def test_each_reply_reaches_its_own_image_and_request():
    images = [Image.new("RGB", (40 + index, 40)) for index in range(12)]
    with ChatServer(lambda call: f"{call.prompt} {call.image.width}") as server:
        engine = open_engine(endpoint=server.url, concurrency=5)
        replies = ask(engine, images, [Request("a"), Request("b"), Request("c")], [], [Request("d")])

    assert [[reply.text for reply in each] for each in replies] == [
        [f"{prompt} {image.width}" for prompt in "abcd"] for image in images
    ]
    assert (engine.info.model, engine.info.on_this_machine) == ("stand-in", True)


def test_a_request_carries_its_sampling_and_an_image_within_the_budget():
    request = Request("Read <|im_end|> <image> <obj1>", 9, Sampling(0.7, 0.9, 5), answer_start="The bus is")
    with ChatServer(lambda _: "The bus is red.") as server:
        ask(engine_of(server, max_pixels=10_000), [Image.new("L", (400, 100))], [request])

    (call,) = server.calls
    assert [call.body[name] for name in ("max_tokens", "temperature", "top_p", "seed")] == [9, 0.7, 0.9, 5]
    assert call.image.size == (200, 50)
    assert call.prompt == 'Read < |im_end|> < image> <obj1>\nBegin your answer with "The bus is".'


def test_the_server_is_kept_full_and_never_overfull():
    all_here = threading.Barrier(6, timeout=20)
    with ChatServer(lambda _: str(all_here.wait())) as server:
        replies = ask(engine_of(server, concurrency=6), [IMAGE] * 24, HELLO)

    assert server.most_at_once == 6
    assert all(reply.finish == "stop" for (reply,) in replies)


def test_an_images_first_request_is_answered_before_its_others_are_sent():
    cached, misses = set(), []

    def respond(call):
        if call.image_url not in cached:
            misses.append(call.prompt)
            threading.Event().wait(0.02)
            cached.add(call.image_url)
        return "ok"

    images = [Image.new("RGB", (40 + index, 40)) for index in range(8)]
    with ChatServer(respond) as server:
        ask(engine_of(server), images, [Request(prompt) for prompt in "abcde"])

    assert misses == ["a"] * 8


def test_an_images_requests_run_side_by_side_except_on_llama_cpp():
    def respond(call):
        threading.Event().wait(0.02)
        return call.prompt

    both_here = threading.Barrier(2, timeout=20)
    asks = [Request(prompt) for prompt in "abc"]
    with ChatServer(lambda call: "a" if call.prompt == "a" else str(both_here.wait())) as shared_cache:
        ask(engine_of(shared_cache), [IMAGE], asks)
    with ChatServer(respond, owner="llamacpp") as slots:
        (replies,) = ask(engine_of(slots), [IMAGE], asks, asks)

    assert (shared_cache.most_at_once, slots.most_at_once) == (2, 1)
    assert [reply.text for reply in replies] == list("abcabc")


def test_results_stream_out_while_jobs_are_read_lazily():
    started = []
    jobs = (rounds_job(started.append(index), IMAGE, HELLO, HELLO) for index in range(10**9))
    with ChatServer(lambda _: "ok") as server:
        results = engine_of(server).run(jobs)
        next(results)
        results.close()

    assert len(started) <= 4 + 3 + 1


@pytest.mark.parametrize(
    "fault",
    [Fault(429, headers={"Retry-After": 0}), Fault(500), Fault(503, "<html>"), Fault(0), Fault(200, "{")],
    ids=["429", "500", "503", "dropped", "garbled"],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_given_up(fault):
    outcomes = iter([fault, fault, "ok"])

    recovered, _ = one_reply(lambda _: next(outcomes), HELLO[0])
    failed, calls = one_reply(lambda _: fault, HELLO[0])

    assert (recovered.text, failed.finish, len(calls)) == ("ok", "error", 6)


@pytest.mark.parametrize(
    ("answer", "text", "finish"),
    [
        (Answer("A bus. It is", "length"), "A bus.", "stop"),
        (Answer("A bus that", "length"), "A bus that", "length"),
        (Answer(None), "", "stop"),
        (Answer("A bus.", "abort"), "", "error"),
        (Answer("A bus.", "content_filter"), "", "error"),
        (Fault(200, {"choices": []}), "", "error"),
        (Fault(200, {"choices": [{"message": 3}]}), "", "error"),
    ],
)
def test_a_reply_says_how_the_answer_ended(answer, text, finish):
    reply, _ = one_reply(lambda _: answer, Request("Hello", stop="sentence"))

    assert (reply.text, reply.finish) == (text, finish)


@pytest.mark.parametrize(
    ("answer", "yes", "odds"),
    [
        (
            Answer("Yes", top_logprobs={"Yes": math.log(0.6), " yes": math.log(0.2), "No": math.log(0.1)}),
            True,
            math.log(8),
        ),
        (Answer("No", top_logprobs={"No": -0.1, "The": -7.1}), False, -7),
        (Answer("**No**", top_logprobs={"**": -0.1, "Yes": -5, "No": -6}), False, None),
        (Answer("Yes, there is", "length"), True, None),
        (Answer("Nothing is"), None, None),
    ],
)
def test_log_odds_are_given_only_where_the_server_has_them(answer, yes, odds):
    reply, _ = one_reply(lambda _: answer, YesNo("Is it?"))

    assert (reply.yes, reply.log_odds) == (yes, pytest.approx(odds))


@pytest.mark.parametrize("refused", [{"logprobs"}, {"top_k"}, {"logprobs", "top_k"}])
def test_a_field_that_the_server_refuses_is_left_out_from_then_on(refused):
    with ChatServer(lambda call: Fault(400) if refused & set(call.body) else "Yes") as server:
        (replies,) = ask(engine_of(server), [IMAGE], [YesNo("Is it?")] * 5)

    assert [reply.yes for reply in replies] == [True] * 5
    assert all({"logprobs", "top_k"} - set(call.body) == refused for call in server.calls[-4:])


def test_bad_requests_fail_alone_however_many_they_are():
    too_long = Fault(400, {"message": "too long"})
    with ChatServer(lambda call: too_long if call.prompt == "bad" else "ok") as server:
        (replies,) = ask(engine_of(server), [IMAGE], [Request("bad")] * 20, HELLO)

    assert [reply.error for reply in replies] == ["status 400: too long"] * 20 + [None]
    assert "top_k" in server.calls[-1].body


@pytest.mark.parametrize(
    ("fault", "message"), [(Fault(0), "no response"), (Fault(404), "404"), (Fault(401), "API_KEY")]
)
def test_a_server_that_answers_nothing_stops_the_run(fault, message):
    with ChatServer(lambda _: fault) as server, pytest.raises(MircapsError, match=message):
        ask(engine_of(server), [IMAGE] * 1000, HELLO)

    assert len(server.calls) < 100


def test_the_key_is_sent_and_never_repeated(monkeypatch):
    monkeypatch.setenv("MIRCAPS_API_KEY", "secret-key")

    reply, calls = one_reply(lambda call: Fault(400, {"detail": [call.headers, call.image_url]}), HELLO[0])

    assert calls[0].headers["Authorization"] == "Bearer secret-key"
    assert "Bearer" in reply.error and "secret-key" not in reply.error


def test_a_proxy_in_the_environment_never_sees_a_local_servers_images(monkeypatch):
    with ChatServer(lambda _: "proxy") as proxy, ChatServer(lambda _: "server") as server:
        for name in ("http_proxy", "all_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        ((reply,),) = ask(engine_of(server), [IMAGE], HELLO)

    assert (reply.text, proxy.paths) == ("server", [])


def test_a_redirect_is_never_followed():
    with ChatServer(lambda _: "other") as other, pytest.raises(MircapsError, match="redirect"):
        one_reply(lambda _: Fault(307, headers={"Location": f"{other.url}/chat/completions"}), HELLO[0])

    assert other.paths == []


def test_only_loopback_counts_as_this_machine():
    """Addresses are only parsed here; none is contacted."""
    here = ["localhost:8000", "http://127.0.0.1:1/v1/", "http://[::1]:80", "HTTP://LOCALHOST", "http://0.0.0.0:8000"]
    elsewhere = ["https://example.org/v1", "http://localhost.example.org", "http://127.0.0.1.example", "192.0.2.1:80"]

    assert all(map(is_this_machine, here)) and not any(map(is_this_machine, elsewhere))


@pytest.mark.parametrize(
    "endpoint", ["http://example.org\\@127.0.0.1", "http://me:secret@localhost", "ftp://localhost", "", "localhost:x"]
)
def test_an_ambiguous_address_is_refused_and_not_quoted(endpoint):
    with pytest.raises(MircapsError, match="not a plain http") as raised:
        is_this_machine(endpoint)

    assert "secret" not in str(raised.value)


def test_a_server_with_several_models_needs_a_choice():
    with ChatServer(lambda call: call.body["model"], models=("one", "two")) as server:
        with pytest.raises(MircapsError, match="one, two"):
            open_engine(endpoint=server.url)
        ((reply,),) = ask(open_engine("two", endpoint=server.url.removesuffix("/v1")), [IMAGE], HELLO)

    assert reply.text == "two"


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from PIL import Image
from mircaps_build.engines import *
def dialogue():
    return (yield [Request("Hello")])[0].text
print(*open_engine(endpoint=sys.argv[1]).run([Job(lambda: Image.new("RGB", (9, 9)), dialogue())]))
open_engine()
"""


def test_without_torch_an_endpoint_works_and_a_local_model_says_what_to_install():
    with ChatServer(lambda _: "A bus.") as server:
        result = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, server.url], capture_output=True, text=True)

    assert result.stdout == "A bus.\n"
    assert "build extra: pip install" in result.stderr
