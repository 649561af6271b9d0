import copy
from dataclasses import replace

import pytest
from PIL import Image

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from mircaps_build.engines import Job, Request, Sampling, YesNo, open_engine  # noqa: E402
from mircaps_build.engines.local.general import GeneralEngine  # noqa: E402
from mircaps_build.engines.local.loading import engine_for  # noqa: E402
from mircaps_build.engines.local.tuned import TunedEngine  # noqa: E402
from mircaps_core.errors import MircapsError  # noqa: E402
from tests.build.engines.jobs import ask, rounds_job  # noqa: E402
from tests.build.engines.tiny_models import (  # noqa: E402
    DEVICE,
    MAX_PIXELS,
    PROMPTS,
    TUNED,
    noise,
    plain_generate,
    tiny,
    tiny_paligemma,
)

BOTH_PATHS = ["internvl", "llava"]
IMAGES = [noise(0, (64, 32)), noise(1, (32, 32)), noise(2, (56, 64))]
REQUESTS = [Request(prompt, 3 + index) for index, prompt in enumerate(PROMPTS)]
SAMPLED = [Request(prompt, 6, Sampling(1.0, 0.9, seed)) for seed, prompt in enumerate(PROMPTS)]


def tiny_engine(family, batch=None):
    return engine_for(*tiny(family), family, max_pixels=MAX_PIXELS, batch=batch)


def texts(replies):
    return [[reply.text for reply in image] for image in replies]


@pytest.mark.parametrize("family", [*TUNED, "llava"])
def test_answers_and_odds_equal_plain_generate_over_several_rounds(family):
    engine = tiny_engine(family)
    model, processor = tiny(family)
    chat = engine.chat
    follow_up = Request("Describe the road. " * 30, 5, answer_start="the bus")

    replies = ask(engine, IMAGES, REQUESTS, [YesNo("Is it a bus?"), follow_up])

    assert isinstance(engine, TunedEngine if family in TUNED else GeneralEngine)
    for image, (*answers, check, followed) in zip(IMAGES, replies, strict=True):

        def plain(prompt, tokens, start="", image=image):
            return plain_generate(model, processor, image, prompt.strip(), tokens, start, **chat.image_options(image))

        assert [each.text for each in answers] == [plain(each.prompt, each.max_new_tokens)[0] for each in REQUESTS]
        assert followed.text == plain(follow_up.prompt, 5, "the bus")[0]
        logits = plain("Is it a bus?", 1)[1]
        odds = (logits[chat.yes_tokens].logsumexp(0) - logits[chat.no_tokens].logsumexp(0)).item()
        assert check.log_odds == pytest.approx(odds, abs=2e-3)
        assert check.yes == (odds > 0)
    assert len({image[-2].log_odds for image in replies}) == len(IMAGES)


@pytest.mark.parametrize("family", ["internvl", "qwen3_vl"])
def test_answers_do_not_depend_on_how_the_work_is_cut_into_steps(family):
    engine = tiny_engine(family)
    whole = ask(engine, IMAGES, REQUESTS + SAMPLED)

    engine.limits = replace(engine.limits, images=2, step_tokens=7, wave_rows=3)

    assert ask(engine, IMAGES, REQUESTS + SAMPLED) == whole


@pytest.mark.parametrize("family", BOTH_PATHS)
def test_a_sampled_answer_depends_on_its_seed_and_not_on_its_batch(family):
    engine = tiny_engine(family)

    together = ask(engine, IMAGES, REQUESTS + SAMPLED)[1][len(REQUESTS) :]

    assert together == [ask(engine, IMAGES[1:2], [request])[0][0] for request in SAMPLED]
    assert SAMPLED[0].prompt == SAMPLED[1].prompt and together[0].text != together[1].text


def test_a_model_without_a_chat_template_is_given_the_bare_prompt():
    model, processor = tiny_paligemma()
    engine = engine_for(model, processor, "tiny")
    inputs = processor(images=IMAGES[1], text='Why\nBegin your answer with "the".', return_tensors="pt").to(DEVICE)
    expected = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]

    replies = ask(engine, IMAGES, [Request("Why", 4, answer_start="the"), *REQUESTS])

    assert replies[1][0].text == processor.decode(expected, skip_special_tokens=True).strip()
    assert not engine.info.forces_answer_start


def test_a_thought_that_the_chat_template_opens_is_closed_before_the_answer():
    model, processor = tiny("llava")
    processor = copy.copy(processor)
    processor.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"

    tokens = engine_for(model, processor, "tiny").chat.tokens_after_image(Request("Why"))

    assert processor.decode(tokens).rstrip().endswith("</think>")


def test_an_image_is_encoded_once_for_all_its_rounds():
    model, processor = tiny("internvl")
    tiles = []
    model.model.multi_modal_projector.register_forward_hook(lambda _, inputs, output: tiles.append(len(output)))

    ask(engine_for(model, processor, "tiny", max_pixels=32 * 32), IMAGES, REQUESTS, [YesNo("Is it?")], SAMPLED)

    assert sum(tiles) == len(IMAGES)


@pytest.mark.parametrize("family", BOTH_PATHS)
def test_a_reply_says_whether_it_ended_or_was_cut_off(family):
    engine = tiny_engine(family)
    ((cut,),) = ask(engine, IMAGES[:1], [Request("Why", 2)])

    engine.chat.end_tokens = frozenset(range(400))
    ((ended,),) = ask(engine, IMAGES[:1], [Request("Why", 2, answer_start="the bus")])

    assert (cut.finish, ended.finish, ended.text) == ("length", "stop", "the bus")


@pytest.mark.parametrize("family", ["idefics3", "internvl", "qwen2_5_vl", "qwen3_vl", "llava"])
def test_specks_slivers_and_odd_modes_get_answers(family):
    images = [noise(0, size) for size in [(6, 9), (1, 300), (300, 1), (1, 1), (3, 3), (4000, 2)]]
    images += [noise(0).convert(mode) for mode in ("L", "P", "RGBA", "CMYK", "1")]

    replies = ask(tiny_engine(family), images, [YesNo("Is it?")])

    assert [reply.finish for (reply,) in replies] == ["stop"] * len(images)


@pytest.mark.parametrize("family", BOTH_PATHS)
def test_a_bad_image_or_request_fails_alone(family, tmp_path):
    (tmp_path / "broken.jpg").write_text("not an image")
    control_tokens = Request("A label reads <IMG_CONTEXT> <image> <|im_end|> <video>", 2)
    images = [lambda: Image.open(tmp_path / "broken.jpg"), Image.new("RGB", (0, 4)), IMAGES[0]]

    broken, empty, (long, marked) = ask(tiny_engine(family), images, [Request("the bus " * 600), control_tokens])

    assert all("could not be read" in reply.error for reply in broken + empty)
    assert long.finish == "error" and "context holds 1024" in long.error
    assert marked.finish != "error"


@pytest.mark.parametrize("family", BOTH_PATHS)
def test_overflow_is_a_failure_and_never_text(family):
    model, processor = tiny(family)
    model.model.language_model.norm.weight.data[0] = torch.nan

    (replies,) = ask(engine_for(model, processor, "tiny"), IMAGES[:1], [REQUESTS[0], SAMPLED[0], YesNo("Is it?")])

    assert [reply.finish for reply in replies] == ["error"] * 3


@pytest.mark.parametrize("family", BOTH_PATHS)
def test_results_stream_out_while_jobs_are_read_lazily(family):
    started = []

    def endless():
        while True:
            started.append(len(started))
            yield rounds_job(started[-1], IMAGES[0], [Request("Why", 2)])

    results = tiny_engine(family, batch=2).run(endless())
    first = [next(results) for _ in range(6)]
    results.close()

    assert len(first) == 6 and len(started) <= 6 + 2 + 3
    assert not torch.is_inference_mode_enabled()


def test_a_job_that_asks_nothing_is_never_loaded():
    def done():
        return "kept"
        yield

    assert list(tiny_engine("internvl").run(Job(pytest.fail, done()) for _ in range(300))) == ["kept"] * 300


def fail_when(too_big, function, failures):
    def limited(*args, **kwargs):
        if too_big(*args, **kwargs):
            failures.append(1)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return function(*args, **kwargs)

    return limited


def test_out_of_memory_shrinks_the_tuned_batch_and_changes_no_answer():
    engine, failures = tiny_engine("qwen3_vl"), []
    expected = ask(engine, IMAGES, SAMPLED, REQUESTS)
    read = engine.decoder.read

    def too_big(segments, *_):
        return sum(segment.end for segment in segments) > 110

    engine.decoder.read = fail_when(too_big, read, failures)
    replies = ask(engine, IMAGES, SAMPLED, [Request("the bus " * 100), *REQUESTS])

    assert failures
    assert all("ran out of memory" in image.pop(len(SAMPLED)).error for image in replies)
    assert replies == expected


def test_out_of_memory_shrinks_the_general_batch_and_changes_no_answer():
    model, processor = tiny("llava")
    engine, failures = engine_for(model, processor, "tiny"), []
    expected = ask(engine, IMAGES, SAMPLED)

    model.generate = fail_when(lambda input_ids, **_: input_ids.numel() > 120, model.generate, failures)
    replies = ask(engine, IMAGES, [Request("the bus " * 100), *SAMPLED])

    assert failures
    assert all("ran out of memory" in image.pop(0).error for image in replies)
    assert replies == expected


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")
def test_a_card_that_really_fills_up_still_gives_every_answer():
    engine = tiny_engine("internvl")
    images, requests = [noise(seed) for seed in range(200)], [Request("the bus " * 300 + "Why", 3), *SAMPLED]
    expected = texts(ask(engine, images, requests))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_stats()["num_ooms"]

    allowed = torch.cuda.memory_reserved() + 24 * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        replies = ask(engine, images, requests)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    assert torch.cuda.memory_stats()["num_ooms"] > before
    assert texts(replies) == expected


@pytest.mark.parametrize("family", ["smolvlm", "internvl", "qwen2_5_vl", "qwen3_vl", "llava"])
def test_a_saved_model_opens_from_its_folder(family, tmp_path):
    for part in tiny(family):
        part.save_pretrained(tmp_path)

    engine = open_engine(str(tmp_path), device=DEVICE, dtype="float32", max_pixels=MAX_PIXELS)

    assert ask(engine, IMAGES, REQUESTS[:1]) == ask(tiny_engine(family), IMAGES, REQUESTS[:1])
    assert (engine.info.revision, engine.info.dtype, engine.info.max_pixels) == (None, "float32", MAX_PIXELS)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "could not be loaded"), ({"device": "cuda:99"}, "no device"), ({"dtype": "int3"}, "no dtype")],
)
def test_a_wrong_choice_is_explained(options, message, tmp_path):
    with pytest.raises(MircapsError, match=message):
        open_engine(str(tmp_path), **options)


def test_a_saved_model_without_a_chat_template_opens(tmp_path):
    for part in tiny_paligemma():
        part.save_pretrained(tmp_path)

    ((reply,),) = ask(open_engine(str(tmp_path), device=DEVICE), IMAGES[:1], [Request("Why", 2)])

    assert reply.finish != "error"


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_vl_moe"])
def test_other_models_whose_processors_have_a_video_part_open_too(kind, tmp_path):
    model, processor = tiny("qwen3_vl" if kind == "qwen3_vl_moe" else "qwen2_5_vl")
    settings = {name: value for name, value in model.config.to_dict().items() if name != "model_type"}
    for part in ("text_config", "vision_config"):
        del settings[part]["model_type"]
    settings["text_config"] |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    settings["vision_config"] |= {"embed_dim": 32, "hidden_size": 64} if kind == "qwen2_vl" else {}
    config = transformers.AutoConfig.for_model(kind, **settings)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)

    engine = open_engine(str(tmp_path), device=DEVICE)

    assert isinstance(engine, GeneralEngine)
    assert ask(engine, IMAGES[:1], [YesNo("Is it?")])[0][0].log_odds is not None
