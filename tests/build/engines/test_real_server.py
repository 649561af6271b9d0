import io
import os
import socket
import subprocess
import sys
import time

import pytest
import requests
from PIL import Image

for module in ("torch", "transformers", "fastapi", "uvicorn", "openai", "accelerate"):
    pytest.importorskip(module, reason="`transformers serve` needs transformers[serving]")

from mircaps_build.engines import Request, YesNo, open_engine  # noqa: E402
from tests.build.engines.jobs import ask  # noqa: E402
from tests.build.engines.tiny_models import PROMPTS, noise, plain_generate, tiny  # noqa: E402


@pytest.fixture
def served(tmp_path):
    """`transformers serve` on loopback with a tiny LLaVA: its address, model and processor."""
    model, processor = tiny("llava")
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(tmp_path), "--device", "cpu"]
    command += ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    log = tmp_path / "server.log"
    with log.open("w") as output:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while not is_up(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}", model, processor
    finally:
        server.kill()
        server.wait()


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
