"""Requests and replies in the chat-completions format."""

import base64
import io
import json
import math
import re
from typing import Any

from PIL import Image

from mircaps_build.engines.intake import failure
from mircaps_build.engines.interface import GREEDY, Ask, Reply, Request, YesNo
from mircaps_build.engines.stops import reply_from

# Fields that some servers refuse. Without the first group, a model's own defaults apply: Qwen2.5-VL's top_k of 1
# would make every retry the same.
OPTIONAL_FIELDS: dict[str, dict[str, Any]] = {
    "sampling": {"top_k": 64, "repetition_penalty": 1.0, "chat_template_kwargs": {"enable_thinking": False}},
    "logprobs": {"logprobs": True, "top_logprobs": 20},
}

_CONTROL_TOKEN = re.compile(r"<(?=\||/?(?:image|img|video|IMG_CONTEXT|end_of_utterance|__media__)>)")
_YES_NO_TOKENS = 4  # room for "**Yes**"


def data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=95, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def optional_groups(ask: Ask) -> set[str]:
    if isinstance(ask, YesNo):
        return {"sampling", "logprobs"}
    return {"sampling", "schema"} if ask.json_schema else {"sampling"}


def _optional_fields(group: str, ask: Ask) -> dict[str, Any]:
    if group == "schema" and isinstance(ask, Request):
        # The one constraint that vLLM, SGLang, LMDeploy and llama.cpp all take.
        named = {"name": "answer", "strict": True, "schema": json.loads(ask.json_schema)}
        return {"response_format": {"type": "json_schema", "json_schema": named}}
    return OPTIONAL_FIELDS[group]


def request_body(model: str, image_url: str, ask: Ask, groups: set[str]) -> dict[str, Any]:
    prompt, sampling, max_tokens = ask.prompt.strip(), GREEDY, _YES_NO_TOKENS
    if isinstance(ask, Request):
        prompt, sampling, max_tokens = ask.prompt_asking_for_start, ask.sampling, ask.max_new_tokens
    # The image comes first, so that all its requests begin alike and the server's prefix cache can hit.
    content = [
        {"type": "image_url", "image_url": {"url": image_url}},
        {"type": "text", "text": _CONTROL_TOKEN.sub("< ", prompt)},
    ]
    return {
        "model": model,
        "messages": [{"role": "user", "content": content}],
        "max_tokens": max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "seed": sampling.seed % 2**31,
        **{field: value for group in sorted(groups) for field, value in _optional_fields(group, ask).items()},
    }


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
    if isinstance(ask, Request):
        return reply_from(text, ask, ended=finish == "stop")
    said = Reply(text.strip(), finish)
    yes = said.yes if odds is None else odds > 0
    return said if yes is None else Reply("Yes" if yes else "No", "stop", odds)


def _log_odds(choice: dict[str, Any]) -> float | None:
    tokens = (choice.get("logprobs") or {}).get("content")
    listed = [(each["token"].strip(), float(each["logprob"])) for each in tokens[0]["top_logprobs"]] if tokens else []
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
