"""From images and requests to a model's inputs, and from its tokens to replies."""

import copy
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from PIL import Image

from mircaps_build.engines.interface import Ask, Reply, Request
from mircaps_build.engines.job_queue import DEFAULT_MAX_PIXELS, failure, fit_image
from mircaps_build.engines.local.families import FAMILIES
from mircaps_build.engines.stops import may_end_at, reply_from, stopped_text

_PROMPT, _ANSWER = "MIRCAPSPROMPT", "MIRCAPSANSWER"


class ChatFormat:
    """The chat template is rendered once, around two marks, and each request is written into that."""

    def __init__(self, model: Any, processor: Any, max_pixels: int | None) -> None:
        self.family = FAMILIES.get(model.config.model_type)
        usual_pixels = self.family.default_max_pixels(processor.image_processor) if self.family else DEFAULT_MAX_PIXELS
        self.max_pixels: int = max_pixels or usual_pixels
        self.context_length: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._processor = processor
        # Worker threads use the processor, which reconfigures its tokenizer on every call.
        # Its lists and tables never change, and copying them would take a third of a second.
        shared = {id(each): each for each in vars(processor.tokenizer).values() if isinstance(each, list | dict)}
        self._tokenizer = copy.deepcopy(processor.tokenizer, shared)
        self.forces_answer_start = bool(processor.chat_template) and not model.config.is_encoder_decoder
        self._head, self._gap, self._before_answer, self._before_start = self._template_parts()
        self.end_tokens = self._end_tokens(model)
        self.yes_tokens, self.no_tokens = self._spellings("Yes"), self._spellings("No")
        markup = {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}
        markup |= {str(getattr(processor, name, None) or "<image>") for name in ("image_token", "video_token")}
        self._markup = re.compile("|".join(map(re.escape, sorted(markup))))
        self._may_end_at = cache(lambda token: may_end_at(self._tokenizer.decode([token])))
        self._encode = lru_cache(4096)(lambda text: self._tokenizer.encode(text, add_special_tokens=False))

    def fit(self, image: Image.Image) -> Image.Image:
        # A family's processor keeps to the budget itself, and one resampling is sharper than two.
        return fit_image(image, self.max_pixels * 4 if self.family else self.max_pixels)

    def inputs(self, images: Sequence[Image.Image], asks: Sequence[Ask]) -> Any:
        """A left-padded batch for `generate`. With a family's model, the images must share their `image_options`."""
        texts = [self._head + self._after_image(ask) for ask in asks]
        return self._process(images, texts, padding=True, padding_side="left")

    def prefix_inputs(self, image: Image.Image) -> Any:
        """The inputs up to the end of the image, which all requests about it share."""
        return self._process([image], [self._head])

    def tokens_after_image(self, ask: Ask) -> list[int]:
        return self._encode(self._after_image(ask))  # type: ignore[no-any-return]

    def has_image_prefix(self) -> bool:
        """Whether the template puts the image first, and cutting after it leaves the tokens as they were."""
        image, ask = Image.new("RGB", (64, 64)), Request("What is it?", answer_start="It is")
        if self._processor.image_token not in self._head:
            return False
        # Padded first: workers that all found the tokenizer still set to pad would race to unset it.
        whole = self.inputs([image], [ask])["input_ids"][0].tolist()
        return bool(whole == self.prefix_inputs(image)["input_ids"][0].tolist() + self.tokens_after_image(ask))

    def image_options(self, image: Image.Image) -> dict[str, Any]:
        if self.family is None:
            return {}
        return self.family.image_options(self._processor.image_processor, image.size, self.max_pixels)

    def refusal(self, prompt_tokens: int, ask: Ask) -> Reply | None:
        """The reply to a request that would not fit in the model's context."""
        needed = prompt_tokens + (ask.max_new_tokens if isinstance(ask, Request) else 1)
        if self.context_length is None or needed <= self.context_length:
            return None
        return failure(f"the request needs {needed} tokens, and the model's context holds {self.context_length}")

    def finished_reply(self, request: Request, tokens: list[int]) -> Reply | None:
        """The reply, if the last of the new `tokens` ends it."""
        if tokens[-1] in self.end_tokens:
            return reply_from(self._text(request, tokens[:-1]), request, ended=True)
        if len(tokens) >= request.max_new_tokens:
            return reply_from(self._text(request, tokens), request, ended=False)
        if request.stop and any(map(self._may_end_at, tokens[-2:])):
            stopped = stopped_text(self._text(request, tokens), request, complete=False)
            if stopped is not None:
                return Reply(stopped.strip(), "stop")
        return None

    def _text(self, request: Request, tokens: list[int]) -> str:
        # Decoded together, because some tokenizers drop the space that begins their first token.
        start = self._encode(self._as_text(request.answer_start)) if self.forces_answer_start else []
        return str(self._tokenizer.decode(start + tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _after_image(self, ask: Ask) -> str:
        prompt, ending = ask.prompt, self._before_answer
        if isinstance(ask, Request) and ask.answer_start.strip():
            if self.forces_answer_start:
                ending = self._before_start + self._as_text(ask.answer_start)
            else:
                prompt = ask.prompt_asking_for_start
        return self._gap + self._as_text(prompt) + ending

    def _as_text(self, text: str) -> str:
        """Break up the model's control tokens, so that a label such as <image> stays a label."""
        return self._markup.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text.strip())

    def _process(self, images: Sequence[Image.Image], texts: list[str], **options: Any) -> Any:
        begin = self._tokenizer.bos_token
        if begin and texts[0].startswith(begin):
            options["add_special_tokens"] = False
        nested = [[image] for image in images] if self._processor.chat_template else list(images)
        options |= self.image_options(images[0])
        return self._processor(images=nested, text=texts, return_tensors="pt", **options)

    def _template_parts(self) -> tuple[str, str, str, str]:
        """What comes before the prompt, apart from its last spaces; those; what precedes a free and a begun answer."""
        if not self._processor.chat_template:
            return "", "", "", ""
        question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _PROMPT}]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": _ANSWER}]}
        thinking = {"enable_thinking": False} if "enable_thinking" in str(self._processor.chat_template) else {}
        asked = self._processor.apply_chat_template([question], add_generation_prompt=True, **thinking)
        answered = self._processor.apply_chat_template([question, answer], **thinking)
        head, _, before_answer = asked.partition(_PROMPT)
        if before_answer.rstrip().endswith("<think>"):
            # Left open, the thought would be taken for the answer.
            before_answer += "\n</think>\n\n"
        before_start = answered.partition(_PROMPT)[2].partition(_ANSWER)[0]
        return head.rstrip(), head[len(head.rstrip()) :], before_answer, before_start

    def _end_tokens(self, model: Any) -> frozenset[int]:
        configured = model.generation_config.eos_token_id
        tokens = configured if isinstance(configured, list) else [configured]
        return frozenset(token for token in [*tokens, self._tokenizer.eos_token_id] if token is not None)

    def _spellings(self, word: str) -> list[int]:
        forms = [space + form for form in (word, word.lower()) for space in ("", " ")]
        encoded = [self._tokenizer.encode(form, add_special_tokens=False) for form in forms]
        return sorted({tokens[0] for tokens in encoded if len(tokens) == 1}) or encoded[0][:1]
