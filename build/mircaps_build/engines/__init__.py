"""Vision-language models behind one interface, in this process or on an OpenAI-compatible server.

def describe(name: str) -> Dialogue[tuple[str, str, bool | None]]:
    (caption,) = yield [Request("Describe the bus.", stop="sentence", answer_start="The bus is")]
    (check,) = yield [YesNo(f"Is this true? {caption.text} Answer Yes or No.")]
    return name, caption.text, check.yes

engine = open_engine()
for name, caption, true in engine.run(Job(partial(Image.open, name), describe(name)) for name in names):
    ...
"""

from mircaps_build.engines.interface import (
    GREEDY,
    KEY_VARIABLE,
    TOKENS_USED,
    Ask,
    Dialogue,
    Endpoints,
    Engine,
    EngineInfo,
    Job,
    Reply,
    Request,
    Sampling,
    YesNo,
)
from mircaps_build.extras import require_extra
from mircaps_core.arguments import one_or_many
from mircaps_core.errors import MircapsError, check_number

__all__ = [
    "GREEDY",
    "KEY_VARIABLE",
    "TOKENS_USED",
    "Ask",
    "Dialogue",
    "Endpoints",
    "Engine",
    "EngineInfo",
    "Job",
    "Reply",
    "Request",
    "Sampling",
    "YesNo",
    "default_model",
    "is_this_machine",
    "open_engine",
]


def open_engine(
    model: str | None = None,
    *,
    endpoint: Endpoints | None = None,
    revision: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    max_pixels: int | None = None,
    concurrency: int | None = None,
    key_variable: str = KEY_VARIABLE,
) -> Engine:
    """Load `model` (a Hub id or a folder; by default the best that fits `device`), or connect to `endpoint`.

    Opening an endpoint sends it no image, so `info.on_this_machine` can be checked first. Its key, if it needs
    one, is read from `key_variable`. `concurrency` bounds the requests in flight to each server, or the images in
    flight in this process.
    """
    check_number("--max-pixels", max_pixels, least=1)
    check_number("--concurrency", concurrency, least=1)
    if endpoint is not None:
        if revision or device or dtype:
            raise MircapsError("A server chooses its own revision, device and dtype. Leave them out with an endpoint.")
        from mircaps_build.engines.endpoint import EndpointEngine

        return EndpointEngine(
            endpoint, model, max_pixels=max_pixels, concurrency=concurrency, key_variable=key_variable
        )
    _require_build_extra()
    from mircaps_build.engines.local.loading import load_engine

    return load_engine(model or default_model(device), revision, device, dtype, max_pixels, concurrency)


def default_model(device: str | None = None) -> str:
    """The model that `open_engine` would load on `device` (by default the best one here). Downloads nothing."""
    _require_build_extra()
    from mircaps_build.engines.local.devices import best_model, choose_device, total_memory

    chosen = choose_device(device)
    return best_model(chosen.type, total_memory(chosen))


def is_this_machine(endpoint: Endpoints) -> bool:
    """Whether images sent to `endpoint` go only to loopback addresses. Makes no connection."""
    from mircaps_build.engines.server import ServerAddress

    return all(ServerAddress.parse(each).on_this_machine for each in one_or_many(endpoint))


def _require_build_extra() -> None:
    require_extra("build", "Running a model in this process", "Or do without: give a server's address as --endpoint.")
