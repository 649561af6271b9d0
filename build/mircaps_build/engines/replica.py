"""One of the servers behind the endpoint engine."""

import threading

import requests
from PIL import Image

from mircaps_build.engines.completions import data_url, optional_groups, read_reply, request_body
from mircaps_build.engines.intake import failure
from mircaps_build.engines.interface import REQUESTS_TO_A_SERVER, Ask, Reply, Request
from mircaps_build.engines.server import RequestFailed, Server
from mircaps_core.errors import MircapsError

_LLAMA_CPP_CONCURRENCY = 4  # its usual number of slots
_CHAT = "/chat/completions"


class Replica:
    """`models` has the owner of each model that the server lists; if it lists none, `silence` says why."""

    def __init__(self, server: Server, concurrency: int | None) -> None:
        self.server, self.url, self._concurrency = server, server.address.url, concurrency
        self.models: dict[str, object] = {}
        self.silence = ""
        self.down = False
        self._refused_groups: set[str] = set()
        self.list_models()

    @property
    def one_by_one(self) -> bool:
        """llama.cpp caches by slot, so requests that run side by side would each encode the image again."""
        return "llamacpp" in self.models.values()

    @property
    def concurrency(self) -> int:
        return self._concurrency or (_LLAMA_CPP_CONCURRENCY if self.one_by_one else REQUESTS_TO_A_SERVER)

    def list_models(self) -> None:
        try:
            with self.server.session() as session:
                listing = self.server.call_once(session, "/models", None)
            self.models = {str(entry["id"]): entry.get("owned_by") for entry in listing["data"]}
            self.silence = ""
        except (RequestFailed, KeyError, TypeError) as error:
            self.models, self.silence = {}, str(error)

    def ask(self, session: requests.Session, model: str, image_url: str, ask: Ask, cancelled: threading.Event) -> Reply:
        """A refused request is tried without its optional fields, which are left out for good if that helps."""
        groups = optional_groups(ask) - self._refused_groups
        for dropped in dict.fromkeys(map(frozenset, [(), *({group} for group in sorted(groups)), groups])):
            body = request_body(model, image_url, ask, groups - dropped)
            try:
                answer = self.server.call(session, _CHAT, body, cancelled)
            except RequestFailed as failed:
                cause = str(failed)
                if failed.status not in (400, 422):
                    break
            else:
                self._refused_groups |= dropped
                return read_reply(answer, ask)
        return failure(cause)

    def fault(self, model: str, *, retry: bool) -> str | None:
        """Why it cannot answer about a blank image. That tells bad requests from a server that can answer none."""
        blank, cancelled = data_url(Image.new("RGB", (64, 64))), threading.Event()
        if not retry:
            cancelled.set()
        with self.server.session() as session:
            return self.ask(session, model, blank, Request("What colour is this?", 1), cancelled).error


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
