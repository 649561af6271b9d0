"""An OpenAI-compatible server on loopback, whose answers and faults a test chooses.

with ChatServer(lambda call: "Yes" if "bus" in call.prompt else Fault(503)) as server:
    engine = open_engine(endpoint=server.url)
"""

import base64
import io
import json
import threading
from dataclasses import dataclass, field, replace

from PIL import Image

from tests.standins.loopback import Handler, Server

_NOT_OPENAIS = ("top_k", "repetition_penalty", "chat_template_kwargs")
_A_THOUGHT = 600  # tokens


@dataclass
class Call:
    body: dict
    headers: dict

    @property
    def prompt(self):
        return self.body["messages"][0]["content"][1]["text"]

    @property
    def image_url(self):
        return self.body["messages"][0]["content"][0]["image_url"]["url"]

    @property
    def image(self):
        return Image.open(io.BytesIO(base64.b64decode(self.image_url.partition(",")[2])))


@dataclass
class Answer:
    """`top_logprobs` maps candidates for the first token to their log-probabilities."""

    text: str | None
    finish: str = "stop"
    top_logprobs: dict | None = None
    reasoning: str = ""
    lists_the_sampled: bool = True


@dataclass
class Fault:
    """A raw response. Status 0 closes the connection without one."""

    status: int
    body: object = field(default_factory=lambda: {"error": {"message": "a fault"}})
    headers: dict = field(default_factory=dict)


class ChatServer(Server):
    """`respond` takes a Call and returns a string, an Answer or a Fault. It runs on many threads at once."""

    def __init__(self, respond, models=("stand-in",), owner="vllm"):
        super().__init__(_Handler)
        self.respond, self.models, self.owner = respond, models, owner
        self.url += "/v1"
        self.capabilities = ["completion", "multimodal"]
        self.calls, self.paths = [], []
        self.lock = threading.Lock()
        self.at_once = self.most_at_once = 0

    @property
    def token_totals(self):
        """As a run ends with them, if every call was answered."""
        return f"Tokens, as the server counts them: {100 * len(self.calls):,} in and {7 * len(self.calls):,} out."


class _Handler(Handler):
    protocol_version = "HTTP/1.0"  # closes each connection

    def do_GET(self):
        self.server.paths.append(self.path)
        listing = {
            "object": "list",
            "data": [{"id": name, "owned_by": self.server.owner} for name in self.server.models],
        }
        if self.server.owner == "llamacpp":
            listing["models"] = [
                {"name": name, "capabilities": self.server.capabilities} for name in self.server.models
            ]
        self._send(Fault(200, listing) if self.path == "/v1/models" else Fault(404))

    def do_POST(self):
        server = self.server
        server.paths.append(self.path)
        call = Call(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), dict(self.headers))
        with server.lock:
            server.calls.append(call)
            server.at_once += 1
            server.most_at_once = max(server.most_at_once, server.at_once)
        outcome = server.respond(call) if self.path == "/v1/chat/completions" else Fault(404)
        with server.lock:
            server.at_once -= 1
        self._send(outcome if isinstance(outcome, Fault) else Fault(200, _completion(outcome, call)))

    def _send(self, response):
        if response.status == 0:
            return
        content = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
        self.send_head(response.status, {"Content-Length": len(content), **response.headers})
        self.wfile.write(content)


def _completion(answer, call):
    """Each request is 100 tokens in and 7 out."""
    answer = answer if isinstance(answer, Answer) else Answer(answer)
    message = {"role": "assistant", "content": answer.text} | (
        {"reasoning": answer.reasoning} if answer.reasoning else {}
    )
    choice = {"index": 0, "message": message, "finish_reason": answer.finish}
    if answer.top_logprobs and call.body.get("logprobs"):
        top = [{"token": token, "logprob": logprob} for token, logprob in answer.top_logprobs.items()]
        sampled = max(top, key=lambda each: each["logprob"])
        listed = [each for each in top if answer.lists_the_sampled or each is not sampled]
        choice["logprobs"] = {"content": [{**sampled, "top_logprobs": listed}]}
    usage = {"prompt_tokens": 100, "completion_tokens": 7, "total_tokens": 107}
    return {"object": "chat.completion", "model": call.body["model"], "choices": [choice], "usage": usage}


# Each of these makes a `respond` behave as that server does.


def as_lmdeploy(respond):
    """The sampled token is left out of `top_logprobs`, and tokens are spelled as in the vocabulary."""

    def lmdeploy(call):
        answer = respond(call)
        if not getattr(answer, "top_logprobs", None):
            return answer
        spelled = {token.replace(" ", "\u0120"): logprob for token, logprob in answer.top_logprobs.items()}
        return replace(answer, top_logprobs=spelled, lists_the_sampled=False)

    return lmdeploy


def as_openai(respond, efforts=("none", "low")):
    """A reasoning model, which names one fault at a time. One without the effort `none` always thinks."""

    def openai(call):
        body, thinks = call.body, call.body.get("reasoning_effort") != "none"
        faults = [(400, f"Unknown parameter: '{name}'.") for name in _NOT_OPENAIS if name in body]
        if "max_tokens" in body:
            faults += [
                (
                    400,
                    "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
                )
            ]
        if body.get("reasoning_effort", efforts[0]) not in efforts:
            faults += [(400, "Unsupported value: 'reasoning_effort' does not support this value with this model.")]
        if thinks:
            faults += [(400, f"Unsupported parameter: '{name}'.") for name in ("temperature", "top_p") if name in body]
            faults += [(403, "You are not allowed to request logprobs from this model")] * ("logprobs" in body)
        if not faults and thinks and body["max_completion_tokens"] < 8:
            faults += [(400, "Could not finish the message because max_tokens or model output limit was reached.")]
        if faults:
            return Fault(faults[0][0], {"error": {"message": faults[0][1], "type": "invalid_request_error"}})
        return Answer("", "length") if thinks and body["max_completion_tokens"] < _A_THOUGHT else respond(call)

    return openai


def as_gemini(respond):
    """It names every unknown field, in an error that is wrapped in a list."""

    def gemini(call):
        unknown = [name for name in (*_NOT_OPENAIS, "seed", "logprobs", "top_logprobs") if name in call.body]
        message = "\n".join(
            f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.' for name in unknown
        )
        return Fault(400, [{"error": {"code": 400, "message": message}}]) if unknown else respond(call)

    return gemini


def as_ollama(respond, can_stop_thinking=True):
    """It ignores unknown fields, and thinks in `reasoning` unless `reasoning_effort` is `none`."""

    def ollama(call):
        thinks = not can_stop_thinking or call.body.get("reasoning_effort") != "none"
        return (
            Answer("", "length", reasoning="Okay,")
            if thinks and call.body["max_tokens"] < _A_THOUGHT
            else respond(call)
        )

    return ollama
