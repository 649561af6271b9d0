"""What models, hosts and browsers send."""

import json
from urllib.error import HTTPError
from urllib.parse import quote_from_bytes
from urllib.request import ProxyHandler, build_opener

import pytest

from mircaps_assess.view import view
from mircaps_build.captioning.answers import fault_of, sentence_of
from mircaps_build.engines import Reply, Request
from mircaps_build.engines.completions import read_reply
from mircaps_build.engines.interface import YesNo
from mircaps_build.grounding.discovery import tags_in
from mircaps_build.grounding.scenes.prompts import read_sentences
from mircaps_core.spans import from_denseworld, from_glamm
from mircaps_fetch.hosts.remote_file import Address
from mircaps_fetch.hosts.replies import HostReply
from tests.builders import add_street
from tests.fuzz.mutations import mutants, survivors

SCENE = {"sentences": [{"text": "A red bus waits by 2 men.", "mentions": [{"phrase": "red bus", "ids": [1, 2]}]}]}
MARKED = "<think>Hm.</think> Sure: [A red bus]<obj1> waits by 2 men <obj2>, <obj0>. It is **U.S.** made."


def text_of(data):
    return data.decode(errors="replace")


@pytest.mark.parametrize("sample", [json.dumps(SCENE), MARKED])
def test_any_answer_gives_text_that_can_be_stored_and_spans_inside_it(sample):
    for data in mutants(sample.encode(), 400):
        reply = Reply(text_of(data), "stop")
        fault_of(sentence_of(reply), "stop")
        assert all(tag.isascii() for tag in tags_in(reply))
        for caption, spans in read_sentences(reply):
            caption.encode()
            assert all(0 <= span.start < span.end <= len(caption) for span in spans)


@pytest.mark.parametrize(
    ("read", "sample", "ids"), [(from_denseworld, MARKED, "abc"), (from_glamm, r"<p> A \[bus </p> [SEG] waits.", ["a"])]
)
def test_damaged_markup_is_refused_or_gives_spans_in_order(read, sample, ids):
    for row in survivors(sample.encode(), 400, lambda data: read(text_of(data), ids)):
        ends = [end for span in zip(row["spans"]["start"], row["spans"]["end"], strict=True) for end in span]
        assert ends == sorted(ends) and max(ends, default=0) <= len(row["caption"])


@pytest.mark.parametrize("ask", [Request("What?", 9, stop="sentence"), YesNo("Is it?")])
def test_any_completion_is_a_reply_or_a_failure(ask):
    logprobs = {"content": [{"top_logprobs": [{"token": "Yes", "logprob": -0.1}, {"token": "no", "logprob": -3}]}]}
    sample = {"choices": [{"message": {"content": "Yes. It is."}, "finish_reason": "stop", "logprobs": logprobs}]}

    for answer in survivors(json.dumps(sample).encode(), 600, json.loads, (ValueError, RecursionError)):
        reply = read_reply(answer, ask)
        assert (reply.finish == "error") == bool(reply.error)
        reply.text.encode()


@pytest.mark.parametrize("sample", [b'{"error": {"message": "Quota 9"}}', b"<html><title>Quota &#57;</title></html>"])
def test_a_hosts_error_is_quoted_as_one_short_printable_line(sample):
    address = Address("https://example.org/a.zip")

    for quoted in survivors(sample, 400, HostReply(None, address, address).quote_body):
        assert len(quoted) < 400 and quoted.isprintable()


def test_the_viewer_answers_or_refuses_any_query(root):
    add_street("in", count=3)
    sample = b'q=red "car of"&low=0.5&high=9&page=1&order=lowest&category=car&id=street/p1&small=1'
    opener = build_opener(ProxyHandler({}))

    with view(root, browser=False) as server:
        for data in mutants(sample, 40):
            for route in ("grid", "details", "image"):
                try:
                    opener.open(f"{server.url}{route}?{quote_from_bytes(data, '&=')}").close()
                except HTTPError as error:
                    assert error.code in (400, 404), data
                    error.close()
