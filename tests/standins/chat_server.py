"""An OpenAI-compatible server on loopback, whose answers and faults a test chooses.

with ChatServer(lambda call: "Yes" if "bus" in call.prompt else Fault(503)) as server:
    engine = open_engine(endpoint=server.url)
"""

import base64
import io
import json
import threading
from dataclasses import dataclass, field

from PIL import Image

from tests.standins.loopback import Handler, Server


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
        self.calls, self.paths = [], []
        self.lock = threading.Lock()
        self.at_once = self.most_at_once = 0


class _Handler(Handler):
    protocol_version = "HTTP/1.0"  # closes each connection

    def do_GET(self):
        self.server.paths.append(self.path)
        listing = {
            "object": "list",
            "data": [{"id": name, "owned_by": self.server.owner} for name in self.server.models],
        }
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
    answer = answer if isinstance(answer, Answer) else Answer(answer)
    choice = {"index": 0, "message": {"role": "assistant", "content": answer.text}, "finish_reason": answer.finish}
    if answer.top_logprobs and call.body.get("logprobs"):
        top = [{"token": token, "logprob": logprob} for token, logprob in answer.top_logprobs.items()]
        choice["logprobs"] = {"content": [{**top[0], "top_logprobs": top}]}
    return {"object": "chat.completion", "model": call.body["model"], "choices": [choice]}
