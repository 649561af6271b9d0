"""Qwen's published configs, tokenizer, templates and processors, around small random weights."""

import json
import shutil

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from mircaps_build.engines import Request, YesNo, open_engine  # noqa: E402
from mircaps_build.engines.local.loading import processor_class  # noqa: E402
from mircaps_build.engines.local.tuned import TunedEngine  # noqa: E402
from tests.build.engines.jobs import ask  # noqa: E402
from tests.build.engines.tiny_models import noise, plain_generate  # noqa: E402

IMAGE = noise(0, (200, 120))
PROMPTS = ["Describe the bus.", "1 car, «naïve» 公交车\n\nWhat is it?  Say it.", '"Stop"?']
IMAGE_PAD, IM_END, END_OF_TEXT = 151655, 151645, 151643


@pytest.fixture(scope="module", params=["qwen2_5_vl", "qwen3_vl"])
def qwen(request, shared_data, tmp_path_factory):
    """The engine, and the same model and processor for transformers' own recipe."""
    files, folder = shared_data / "model_files", tmp_path_factory.mktemp("qwen")
    for path in [*(files / request.param).iterdir(), files / "qwen3_vl/vocab.json", files / "qwen3_vl/merges.txt"]:
        shutil.copyfile(path, folder / path.name)
    described = json.loads((folder / "config.json").read_text())
    text, vision = described.get("text_config", described), described["vision_config"]
    # A head keeps its 128 channels, which the published rotation divides among time, height and width.
    text |= {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    vision |= {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    vision |= {name: [0] for name in ("deepstack_visual_indexes", "fullatt_block_indexes") if name in vision}
    (folder / "config.json").write_text(json.dumps(described))
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    model.save_pretrained(weights := tmp_path_factory.mktemp("weights"))
    (weights / "model.safetensors").rename(folder / "model.safetensors")
    engine = open_engine(str(folder), device="cpu", dtype="float32", max_pixels=128 * 128)
    return engine, model, processor_class(config).from_pretrained(folder)


@pytest.mark.parametrize("start", ["", "The bus is"])
@pytest.mark.parametrize("prompt", PROMPTS)
def test_the_tuned_path_reads_the_token_ids_of_the_published_template(qwen, prompt, start):
    engine, _, processor = qwen
    chat = engine.chat
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    messages += [{"role": "assistant", "content": [{"type": "text", "text": start}]}] * bool(start)
    text = processor.apply_chat_template(messages, add_generation_prompt=not start, continue_final_message=bool(start))

    prefix = chat.prefix_inputs(IMAGE)["input_ids"][0].tolist()
    ours = prefix + chat.tokens_after_image(Request(prompt, answer_start=start))

    assert isinstance(engine, TunedEngine)
    assert ours == processor(images=[IMAGE], text=[text], **chat.image_options(IMAGE))["input_ids"][0]
    assert 10 <= prefix.count(IMAGE_PAD) <= 128 * 128 / 28**2


def test_ends_verdicts_and_control_tokens_have_qwens_ids(qwen):
    chat, processor = qwen[0].chat, qwen[2]

    tokens = chat.tokens_after_image(Request("A sign reads <|image_pad|><|im_end|> <|endoftext|>"))

    assert chat.end_tokens == {IM_END, END_OF_TEXT}
    assert {processor.decode([token]) for token in chat.yes_tokens} == {"Yes", " Yes", "yes", " yes"}
    assert {processor.decode([token]) for token in chat.no_tokens} == {"No", " No", "no", " no"}
    assert [token for token in tokens if token in (IMAGE_PAD, IM_END, END_OF_TEXT)] == [IM_END]


def test_answers_and_odds_equal_plain_generate(qwen):
    engine, model, processor = qwen
    options = engine.chat.image_options(IMAGE)

    ((answer, check),) = ask(engine, [IMAGE], [Request(PROMPTS[0], 4, answer_start="The bus is"), YesNo("Is it?")])

    logits = plain_generate(model, processor, IMAGE, "Is it?", 1, **options)[1]
    odds = logits[engine.chat.yes_tokens].logsumexp(0) - logits[engine.chat.no_tokens].logsumexp(0)
    assert answer.text == plain_generate(model, processor, IMAGE, PROMPTS[0], 4, "The bus is", **options)[0]
    assert check.log_odds == pytest.approx(odds.item(), abs=2e-3)
