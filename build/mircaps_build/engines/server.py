"""One OpenAI-compatible server: where it is, bounded retries, and the fields that it takes."""

import ipaddress
import logging
import os
import random
import re
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import urlsplit

import requests
from PIL import Image

from mircaps_build.engines.completions import STILL_THINKING, ServerDialect, data_url, read_reply, tokens_of
from mircaps_build.engines.interface import KEY_VARIABLE, REQUESTS_TO_A_SERVER, TOKENS_USED, Ask, Reply, Request
from mircaps_build.engines.job_queue import failure
from mircaps_core.errors import MircapsError

_ATTEMPTS = 6
_TIMEOUT = (10, 600)  # seconds to connect, and to answer from the back of a full queue
_LONGEST_PAUSE = 60
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}

_LLAMA_CPP_CONCURRENCY = 4  # its usual number of slots
_CHAT = "/chat/completions"
_NEWER_LIMIT = "max_completion_tokens"
_THINKING_TOKENS = 2048
# OpenAI's 400 for a request that it took, if thoughts used up a limit of a few tokens.
_LIMIT_REACHED = "output limit was reached"
_HEALTH_CHECK = Request("What colour is this?", 1)
# The refusals that a user should know of.
_LOSSES = {
    "temperature": "it samples in its own way, whatever the recipe says",
    "seed": "a sampled answer cannot be repeated",
    "logprobs": "a check gives Yes or No and no score",
}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerAddress:
    url: str
    host: str
    on_this_machine: bool

    @classmethod
    def parse(cls, endpoint: str) -> Self:
        """The URL is rebuilt from the parts that were judged, so no other parser can read another host into it."""
        problem = MircapsError(
            "The endpoint is not a plain http or https address. Write it as http://localhost:8000/v1, with no "
            f"user name or query, and put a key in the variable {KEY_VARIABLE}."
        )
        try:
            parts = urlsplit(endpoint.strip() if "://" in endpoint else f"http://{endpoint.strip()}")
            name, port = parts.hostname or "", parts.port
        except ValueError:
            raise problem from None
        if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:\[\]-]+", parts.netloc) or parts.query:
            raise problem
        # Servers print the address they listen on, and people paste it.
        name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(name, name)
        host = (f"[{name}]" if ":" in name else name) + (f":{port}" if port is not None else "")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        return cls(f"{parts.scheme}://{host}{path}", host, _is_loopback(name))


def _is_loopback(name: str) -> bool:
    """No name but localhost counts: what another resolves to can change between the check and the request."""
    try:
        addresses = [found[4][0] for found in socket.getaddrinfo(name, None)] if name == "localhost" else [name]
        return all(ipaddress.ip_address(address).is_loopback for address in addresses)
    except (ValueError, OSError):
        return False


class RequestFailed(Exception):
    """One request got no answer. `status` is None when no response came."""

    def __init__(self, cause: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.status, self.retry_after = status, retry_after


class _Refused(RequestFailed):
    """The server will not take this request as it is."""


class Server:
    def __init__(self, address: ServerAddress, first_pause: float, key_variable: str) -> None:
        self.address, self._first_pause, self._key_variable = address, first_pause, key_variable
        self._key = os.environ.get(key_variable, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise MircapsError(f"{key_variable} holds a space or an unusual character. Set it to the key alone.")

    def session(self) -> requests.Session:
        """For one thread."""
        session = requests.Session()
        # A proxy from the environment would carry a local server's images off this machine.
        session.trust_env = not self.address.on_this_machine
        session.auth = self._authorise
        return session

    def call(self, session: requests.Session, path: str, body: Any, cancelled: threading.Event) -> dict[str, Any]:
        """Raises RequestFailed, or MircapsError where no other request could fare better."""
        for attempt in range(_ATTEMPTS - 1):
            try:
                return self.call_once(session, path, body)
            except RequestFailed as failed:
                pause = max(failed.retry_after, self._first_pause * 2**attempt * random.uniform(1, 1.5))
                if failed.status not in {None, *_PASSING_STATUSES} or cancelled.wait(min(pause, _LONGEST_PAUSE)):
                    raise
        return self.call_once(session, path, body)

    def call_once(self, session: requests.Session, path: str, body: Any) -> dict[str, Any]:
        url, method = self.address.url + path, "GET" if body is None else "POST"
        try:
            response = session.request(method, url, json=body, timeout=_TIMEOUT, allow_redirects=False)
        except requests.RequestException as error:
            raise RequestFailed(f"no response ({type(error).__name__})") from None
        status = response.status_code
        if 300 <= status < 400:
            raise MircapsError(
                f"{url} redirects elsewhere (status {status}), and images never follow a redirect. "
                "Give the server's final address as the endpoint."
            )
        # OpenAI refuses `logprobs` with a 403, under a good key.
        refused = status in (400, 422) or (status == 403 and "logprobs" in (body or ()) and "logprobs" in response.text)
        if status in (401, 403) and not refused:
            raise MircapsError(
                f"{url} refused access (status {status}). Put its key in the variable {self._key_variable}."
            )
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if status == 200 and isinstance(answer, dict):
            return answer
        if status == 200:
            raise RequestFailed("the response was not a JSON object")
        wait = response.headers.get("Retry-After", "")
        cause = f"status {status}: {self._message(answer or response.text)}"
        raise (_Refused if refused else RequestFailed)(cause, status, float(wait) if wait.isdecimal() else 0)

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _message(self, body: Any) -> str:
        """Servers nest their message differently, and some quote the request, key and image included."""
        body = body[0] if isinstance(body, list) and len(body) == 1 else body  # as Gemini wraps it
        for field in ("error", "message", "detail"):
            if isinstance(body, dict):
                body = body.get(field, body)
        text = re.sub(r"base64,[\w+/=]+", "base64,...", str(body))
        return " ".join((text.replace(self._key, "<key>") if self._key else text).split())[:300]


class Replica:
    """`models` has the owner of each model that the server lists; if it lists none, `silence` says why."""

    def __init__(self, server: Server, concurrency: int | None) -> None:
        self.server, self.url, self._concurrency = server, server.address.url, concurrency
        self.models: dict[str, object] = {}
        self.silence = ""
        self.down = False
        self.list_models()
        self._dialect, self._learning = ServerDialect(takes_grammars=self.is_llama_cpp), threading.Lock()

    @property
    def is_llama_cpp(self) -> bool:
        return "llamacpp" in self.models.values()

    @property
    def concurrency(self) -> int:
        return self._concurrency or (_LLAMA_CPP_CONCURRENCY if self.is_llama_cpp else REQUESTS_TO_A_SERVER)

    def list_models(self) -> None:
        try:
            with self.server.session() as session:
                listing = self.server.call_once(session, "/models", None)
            self.models = {str(entry["id"]): entry.get("owned_by") for entry in listing["data"]}
            self.silence = ""
        except (RequestFailed, KeyError, TypeError) as error:
            self.models, self.silence = {}, str(error)
            return
        # It would answer each image with a 500, which looks like a passing fault and is retried for minutes.
        match listing.get("models"):
            case [{"capabilities": list(abilities)}] if self.is_llama_cpp and "multimodal" not in abilities:
                raise MircapsError(
                    f"{self.url} takes no images. Start llama-server with a vision model and its --mmproj file."
                )

    def ask(self, session: requests.Session, model: str, image_url: str, ask: Ask, cancelled: threading.Event) -> Reply:
        def send(dialect: ServerDialect) -> Reply:
            try:
                answer = self.server.call(session, _CHAT, dialect.body(model, image_url, ask), cancelled)
            except _Refused as refusal:
                if _LIMIT_REACHED in str(refusal):
                    return STILL_THINKING
                raise
            TOKENS_USED.add(tokens_of(answer))
            return read_reply(answer, ask)

        try:
            had_room, reply = self._dialect.thinking_tokens, self._negotiated(send, ask)
            if reply is STILL_THINKING and not had_room and ask is not _HEALTH_CHECK:
                self._make_room_to_think()
                reply = self._negotiated(send, ask)
        except RequestFailed as failed:
            return failure(str(failed))
        return reply

    def _negotiated(self, send: Callable[[ServerDialect], Reply], ask: Ask) -> Reply:
        tried = self._dialect
        try:
            return send(tried)
        except _Refused:
            # The first requests are all refused at once, and one thread finds out why for all.
            with self._learning:
                if self._dialect is tried:
                    return self._learn(send, ask)
        return self._negotiated(send, ask)

    def _learn(self, send: Callable[[ServerDialect], Reply], ask: Ask) -> Reply:
        """Servers word their refusals differently, so the optional fields are taken out and put back one by one.

        A request that is refused even without them is itself at fault, and changes nothing.
        """
        known, fields = self._dialect, self._dialect.optional_fields(ask)
        dialect = known.refusing({name: len(alternatives) for name, alternatives in fields.items()})
        try:
            reply = send(dialect)
        except _Refused as refusal:
            # Only if it is named: a server that does not know this spelling would ignore it, and never stop.
            if dialect.limit == _NEWER_LIMIT or _NEWER_LIMIT not in str(refusal):
                raise
            reply = send(dialect := replace(dialect, limit=_NEWER_LIMIT))
        for name, alternatives in fields.items():
            for refusals in range(known.refusals.get(name, 0), len(alternatives)):
                with suppress(_Refused):
                    reply, dialect = send(richer := dialect.refusing({name: refusals})), richer
                    break
            else:
                if name in _LOSSES and known.refusals.get(name, 0) < len(alternatives):
                    _log.warning("%s refuses `%s`, so %s.", self.url, name, _LOSSES[name])
        self._dialect = dialect
        return reply

    def _make_room_to_think(self) -> None:
        with self._learning:
            if not self._dialect.thinking_tokens:
                self._dialect = replace(self._dialect, thinking_tokens=_THINKING_TOKENS)
                _log.warning(
                    "The model at %s thinks although it was asked not to, so each answer may take %d more tokens. "
                    "A model that does not think is many times faster.",
                    self.url,
                    _THINKING_TOKENS,
                )

    def fault(self, model: str, *, retry: bool) -> str | None:
        """Why it cannot answer about a blank image. That tells bad requests from a server that can answer none."""
        blank, cancelled = data_url(Image.new("RGB", (64, 64))), threading.Event()
        if not retry:
            cancelled.set()
        with self.server.session() as session:
            reply = self.ask(session, model, blank, _HEALTH_CHECK, cancelled)
        # A model that thinks for too long every time is of no more use than one that is down.
        return None if reply is STILL_THINKING and not self._dialect.thinking_tokens else reply.error


def common_model(replicas: list[Replica], model: str | None) -> str:
    """The model that was named, or else their only one. The answers of different models must not be mixed."""
    listing = [each for each in replicas if not each.silence]
    offers = [{model} if model in each.models else set(each.models) for each in listing]
    for replica, offer in zip(listing, offers, strict=True):
        if offer != offers[0]:
            lists = "; ".join(f"{each.url} offers {_names(each)}" for each in (listing[0], replica))
            raise MircapsError(f"The endpoints must serve the same model, but {lists}. Leave one out.")
    if model is not None:
        return model
    if not listing:
        raise MircapsError(
            f"{replicas[0].url} did not list its models: {replicas[0].silence}\n"
            "Check the address and that the server has finished starting, or name the model."
        )
    if len((first := listing[0]).models) != 1:
        raise MircapsError(f"{first.url} offers {len(first.models)} models. Name the one to use: {_names(first)}")
    return next(iter(first.models))


def _names(replica: Replica) -> str:
    return ", ".join(list(replica.models)[:10])
