"""Requests and replies in the chat-completions format."""

import base64
import io
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from PIL import Image

from mircaps_build.engines.interface import GREEDY, Ask, Reply, Request, Tokens, YesNo
from mircaps_build.engines.job_queue import failure
from mircaps_build.engines.stops import after_thoughts, reply_from

_CONTROL_TOKEN = re.compile(r"<(?=\||/?(?:image|img|video|IMG_CONTEXT|end_of_utterance|__media__)>)")
_YES_NO_TOKENS = 4  # room for "**Yes**"
# LMDeploy gives tokens as the vocabulary spells them, with one of these marks for a space.
_SPACES = " \n\u0120\u2581"

STILL_THINKING = failure("the model used up its tokens on thinking; choose a model whose thinking can be turned off")

Fields = dict[str, Any]


def data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    # Pillow would pass on the file's comment and XMP by itself.
    image.save(buffer, "JPEG", quality=95, subsampling=0, comment=b"", xmp=b"")
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


@dataclass(frozen=True)
class ServerDialect:
    """What a server takes. `refusals` counts the refused alternatives of each optional field."""

    refusals: Mapping[str, int] = field(default_factory=dict)
    limit: str = "max_tokens"
    thinking_tokens: int = 0
    takes_grammars: bool = False

    def refusing(self, refusals: Mapping[str, int]) -> Self:
        return replace(self, refusals={**self.refusals, **refusals})

    def optional_fields(self, ask: Ask) -> dict[str, list[Fields]]:
        """All that some server refuses, each with its alternatives from the best on.

        Thinking comes first, because OpenAI takes a temperature or `logprobs` only from a model that does not think.
        """
        sampling = ask.sampling if isinstance(ask, Request) else GREEDY
        values: dict[str, list[Any]] = {
            "reasoning_effort": ["none", "minimal", "low"],
            "chat_template_kwargs": [{"enable_thinking": False}],
            "temperature": [sampling.temperature],
            "top_p": [sampling.top_p],
            "seed": [sampling.seed % 2**31],
            # Or a model's own defaults apply: Qwen2.5-VL's top_k of 1 would make every retry the same.
            "top_k": [64],
            "repetition_penalty": [1.0],
        }
        fields = {name: [{name: value} for value in own] for name, own in values.items()}
        if isinstance(ask, YesNo):
            fields["logprobs"] = [{"logprobs": True, "top_logprobs": count} for count in (20, 5)]
        elif ask.json_schema:
            # The one constraint that vLLM, SGLang, LMDeploy and llama.cpp all take.
            named = {"name": "answer", "strict": True, "schema": json.loads(ask.json_schema)}
            fields["response_format"] = [{"response_format": {"type": "json_schema", "json_schema": named}}]
        elif self.takes_grammars and (start := ask.answer_start.strip()):
            # llama.cpp's usual models are small, and do not begin as they are asked to.
            fields["grammar"] = [{"grammar": f'root ::= " "? {json.dumps(start, ensure_ascii=False)} [^\\x00]*'}]
        return fields

    def body(self, model: str, image_url: str, ask: Ask) -> Fields:
        prompt, tokens = ask.prompt.strip(), _YES_NO_TOKENS
        if isinstance(ask, Request):
            prompt, tokens = ask.prompt_asking_for_start, ask.max_new_tokens
        # The image comes first, so that all its requests begin alike and the server's prefix cache can hit.
        content = [
            {"type": "image_url", "image_url": {"url": image_url}},
            {"type": "text", "text": _CONTROL_TOKEN.sub("< ", prompt)},
        ]
        body = {
            "model": model,
            "messages": [{"role": "user", "content": content}],
            self.limit: tokens + self.thinking_tokens,
        }
        for name, alternatives in self.optional_fields(ask).items():
            body |= next(iter(alternatives[self.refusals.get(name, 0) :]), {})
        return body


def tokens_of(answer: Fields) -> Tokens:
    match answer.get("usage"):
        case {"prompt_tokens": int(read), "completion_tokens": int(written), **others}:
            # Gemini counts its thoughts only in the total, and bills them as output.
            total = others.get("total_tokens")
            return Tokens(read, max(written, total - read) if isinstance(total, int) else written)
    return Tokens()


def read_reply(answer: dict[str, Any], ask: Ask) -> Reply:
    try:
        (choice,) = answer["choices"]
        text, finish = choice["message"].get("content") or "", choice["finish_reason"]
        odds = _log_odds(choice) if isinstance(ask, YesNo) else None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        return failure("the server's answer was not one chat completion")
    if finish not in ("stop", "length") or not isinstance(text, str):
        return failure(f"the server gave no usable answer (finish_reason {str(finish)[:40]})")
    # JSON can carry half a character, which no file can.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if finish == "length" and not after_thoughts(text):
        return STILL_THINKING
    if isinstance(ask, Request):
        return reply_from(text, ask, ended=finish == "stop")
    said = Reply(after_thoughts(text).strip(), finish)
    yes = said.yes if odds is None else odds > 0
    return said if yes is None else Reply("Yes" if yes else "No", "stop", odds)


def _log_odds(choice: dict[str, Any]) -> float | None:
    first = ((choice.get("logprobs") or {}).get("content") or [{}])[0]
    tokens = list(first.get("top_logprobs") or ())
    # LMDeploy leaves the sampled token out of its rivals' list.
    if "logprob" in first and all(each["token"] != first["token"] for each in tokens):
        tokens.append(first)
    listed = [(each["token"].strip(_SPACES), float(each["logprob"])) for each in tokens]
    listed = [(word, logprob) for word, logprob in listed if math.isfinite(logprob)]
    # Where the answer begins with something else, such as <think>, the first token's odds say nothing.
    if len(listed) < 2 or max(listed, key=lambda each: each[1])[0].lower() not in ("yes", "no"):
        return None

    def log_chance(wanted: str) -> float:
        # A word that missed the list is at most as likely as the last one on it.
        found = [logprob for word, logprob in listed if word in (wanted, wanted.lower())]
        found = found or [min(logprob for _, logprob in listed)]
        return max(found) + math.log(sum(math.exp(logprob - max(found)) for logprob in found))

    return log_chance("Yes") - log_chance("No")
