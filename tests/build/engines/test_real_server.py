import io
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import requests
from PIL import Image

for module in ("torch", "transformers", "fastapi", "uvicorn", "openai", "accelerate"):
    pytest.importorskip(module, reason="`transformers serve` needs transformers[serving]")

from mircaps_build.engines import Request, YesNo, open_engine  # noqa: E402
from tests.build.engines.jobs import ask  # noqa: E402
from tests.build.engines.tiny_models import PROMPTS, noise, plain_generate, tiny  # noqa: E402
from tests.real_models import downloadable  # noqa: E402

pytestmark = pytest.mark.slow


@contextmanager
def serving(command, log):
    """Gives the address of a server on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with log.open("w") as output:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while not is_up(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def served(tmp_path):
    """`transformers serve` with a tiny LLaVA: its address, model and processor."""
    model, processor = tiny("llava")
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(tmp_path), "--device", "cpu"]
    with serving([*command, "--dtype", "float32"], tmp_path / "server.log") as url:
        yield url, model, processor


def is_up(port):
    with requests.Session() as session:
        session.trust_env = False
        try:
            return session.get(f"http://127.0.0.1:{port}/health", timeout=5).ok
        except requests.RequestException:
            return False


def as_sent(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=95, subsampling=0)
    return Image.open(buffer)


def test_a_real_server_gives_the_answers_of_plain_generate(served, tmp_path):
    url, model, processor = served
    images = [noise(0), noise(1)]
    engine = open_engine(str(tmp_path), endpoint=url, concurrency=3)

    replies = ask(engine, images, [Request(prompt, 4) for prompt in PROMPTS[1:4]], [YesNo("Is it a bus?")])

    for image, (*answers, check) in zip(images, replies, strict=True):
        expected = [plain_generate(model, processor, as_sent(image), prompt, 4)[0] for prompt in PROMPTS[1:4]]
        assert [(answer.text, answer.finish) for answer in answers] == [(text, "length") for text in expected]
        assert (check.error, check.log_odds) == (None, None)


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the PATH")
def test_llama_cpp_writes_checks_and_follows_a_schema(tmp_path, shared_data):
    pytest.importorskip("gguf")
    from benchmarks.smolvlm_gguf import MODEL, write_gguf

    model, vision = write_gguf(tmp_path, downloadable(MODEL))
    schema = {"type": "object", "properties": {"people": {"type": "integer"}}, "required": ["people"]}
    asks = [
        Request("Describe the person.", 16, stop="sentence", answer_start="The person is"),
        Request(
            "How many people? Answer in JSON.", 20, json_schema=json.dumps(schema | {"additionalProperties": False})
        ),
        *(YesNo(f"Is there a {thing}? Answer Yes or No.") for thing in ("person", "zebra")),
        Request("a b " * 9000),
    ]

    with serving(["llama-server", "-m", model, "--mmproj", vision, "-t", "1", "-fa", "off"], tmp_path / "log") as url:
        photo = Image.open(shared_data / "coco/images/000000252219.jpg")
        ((sentence, counted, person, zebra, too_long),) = ask(open_engine(endpoint=url), [photo], asks)

    assert sentence.text.startswith("The person is") and sentence.finish == "stop"
    assert json.loads(counted.text) == {"people": 3}
    assert person.log_odds > 2 and zebra.log_odds < -2
    assert "context size" in too_long.error
