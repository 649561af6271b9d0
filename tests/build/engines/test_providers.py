"""Servers that differ from vLLM, through stand-ins that follow their source or their reported replies."""

import math
from dataclasses import replace

import pytest
from PIL import Image

from mircaps_build import caption
from mircaps_build.engines import Request, Sampling, YesNo
from mircaps_build.engines.endpoint import EndpointEngine
from mircaps_build.executors import machine
from mircaps_core.errors import MircapsError
from tests.build.engines.jobs import ask
from tests.builders import add_street
from tests.standins.chat_server import Answer, ChatServer, Fault, as_gemini, as_lmdeploy, as_ollama, as_openai

IMAGES = [Image.new("RGB", (64 + index, 48), "red") for index in range(12)]
ASKS = [Request("Describe it.", 9, Sampling(0.7, 0.9, 5)), YesNo("Is it? Yes or No.")]


def model(call):
    no = Answer("No", top_logprobs={"No": math.log(0.7), " No": math.log(0.1), "Yes": math.log(0.2), "The": -9})
    return no if "Yes or No" in call.prompt else "The car is red."


def run(respond, asks=ASKS):
    with ChatServer(respond) as server:
        replies = ask(EndpointEngine(server.url, first_pause=0, concurrency=6), IMAGES, asks)
    last = {call.prompt: call.body for call in server.calls}
    return replies, [last[each.prompt] for each in asks], len(server.calls)


@pytest.mark.parametrize(
    ("respond", "odds", "warnings"),
    [
        (as_lmdeploy(model), -math.log(4), []),
        (as_ollama(model), -math.log(4), []),
        (as_ollama(model, can_stop_thinking=False), -math.log(4), ["thinks although"]),
        (as_openai(model), -math.log(4), []),
        (as_openai(model, efforts=("minimal", "low")), None, ["`temperature`", "thinks although", "`logprobs`"]),
        (as_gemini(model), None, ["`seed`", "`logprobs`"]),
    ],
    ids=["LMDeploy", "Ollama", "Ollama, always thinking", "OpenAI", "OpenAI, always thinking", "Gemini"],
)
def test_each_server_writes_and_checks_and_says_once_what_it_cannot_do(respond, odds, warnings, caplog):
    replies, _, calls = run(respond)

    for answer, check in replies:
        assert (answer.text, check.yes, check.log_odds) == ("The car is red.", False, pytest.approx(odds))
    assert len(caplog.messages) == len(warnings) and all(words in caplog.text for words in warnings)
    assert calls <= 2 * len(IMAGES) + 45


@pytest.mark.parametrize("efforts", [("none", "low"), ("minimal", "low")])
def test_openai_can_be_asked_for_checks_alone(efforts):
    replies, _, _ = run(as_openai(model, efforts), ASKS[1:])

    assert {check.yes for (check,) in replies} == {False}


def test_only_what_is_refused_is_left_out():
    _, (openai, _), _ = run(as_openai(model))
    _, (gemini, _), _ = run(as_gemini(model))

    sampling = {"reasoning_effort": "none", "temperature": 0.7, "top_p": 0.9}
    for body, own in ((openai, {"max_completion_tokens": 9, "seed": 5}), (gemini, {"max_tokens": 9})):
        assert {name: body[name] for name in body.keys() - {"model", "messages"}} == sampling | own


def test_a_limit_that_is_too_high_is_not_respelled_for_a_server_that_would_ignore_it():
    def respond(call):
        return Fault(400, {"error": "max_tokens is too large"}) if call.body.get("max_tokens", 0) > 99 else "ok"

    replies, (_, body), _ = run(respond, [Request("long", 100), Request("short", 9)])

    assert {(long.error, short.text) for long, short in replies} == {("status 400: max_tokens is too large", "ok")}
    assert body["max_tokens"] == 9 and "seed" in body


def test_a_check_is_read_after_thoughts_in_the_text():
    def respond(call):
        return Answer("<think>Yes, or", "length") if call.body["max_tokens"] < 99 else "<think>Yes, or not.</think> No"

    assert {check.yes for (check,) in run(respond, ASKS[1:])[0]} == {False}


def test_a_model_that_never_stops_thinking_stops_the_run():
    with pytest.raises(MircapsError, match="used up its tokens on thinking"):
        run(lambda _: Answer("", "length", reasoning="Hm."))


def test_no_comment_of_the_file_goes_to_the_server():
    (image := IMAGES[0].copy()).info.update(comment=b"taken at my home", xmp=b"<x>my name</x>")
    with ChatServer(model) as server:
        ask(EndpointEngine(server.url), [image], ASKS[:1])

    assert not {"comment", "xmp"} & set(server.calls[0].image.info)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_run_ends_with_its_token_totals_and_shows_each_warning_once(root, tmp_path, monkeypatch, caplog, processes):
    class Spread(machine.Machine):
        def start(self, step, needs, *others, **named):
            return super().start(step, replace(needs, gpu=True), *others, **named)

    monkeypatch.setattr("mircaps_build.executors.Machine", Spread)
    monkeypatch.setattr(machine, "visible_gpus", lambda: ["0", "1"][:processes])
    add_street(tmp_path / "in", count=2)
    lines, answered = [], []

    with ChatServer(as_gemini(lambda call: answered.append(call) or model(call))) as server:
        caption(endpoint=server.url, yes=True, announce=lines.append)

    assert f"Tokens, as the server counts them: {100 * len(answered):,} in and {7 * len(answered):,} out." in lines
    assert caplog.text.count("`seed`") == 1 and ("2 GPUs" in "".join(lines)) == (processes == 2)


def test_llama_cpp_without_its_vision_encoder_is_refused_at_once():
    with ChatServer(model, owner="llamacpp") as server:
        server.capabilities = ["completion"]
        with pytest.raises(MircapsError, match="--mmproj"):
            EndpointEngine(server.url)


def test_only_llama_cpp_is_given_a_grammar_for_the_start_of_an_answer():
    grammars = []
    for owner in ("llamacpp", "vllm"):
        with ChatServer(model, owner=owner) as server:
            ask(EndpointEngine(server.url), IMAGES[:1], [Request("Describe it.", answer_start='The "A" car is ')])
        grammars.append(server.calls[0].body.get("grammar"))

    assert grammars == [r'root ::= " "? "The \"A\" car is" [^\x00]*', None]
