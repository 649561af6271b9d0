"""`Trainer`, set up the same way for every kind. Under `accelerate launch` or `torchrun` it uses several GPUs."""

import math
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file

from mircaps_build.checkpoints import without_bars
from mircaps_build.engines.local.devices import choose_device, choose_dtype, is_out_of_memory
from mircaps_build.training.output import Record, best_weights, delete_best_weights, last_checkpoint, save_record
from mircaps_build.training.settings import Training, best_step
from mircaps_core.errors import MircapsError
from mircaps_core.parallel import thread_count
from mircaps_core.progress import progress

_LOSSES_LOGGED = 100


@dataclass(frozen=True)
class Learner:
    """`model` returns its `loss` for a batch from `collate`. `processor` is saved beside it.

    Weights whose names contain one of `frozen` stay as they are. With LoRA so do all but the linear layers, which get
    adapters, and the modules named in `in_full`.

    `validate` scores the model after each epoch, higher being better. The best weights are kept, and training stops
    after `patience` epochs without better ones, unless that is 0.
    """

    model: Any
    processor: Any
    collate: Callable[[Sequence[Any]], dict[str, Any]]
    frozen: tuple[str, ...] = ()
    in_full: tuple[str, ...] = ()
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    validate: Callable[[], float] | None = None
    patience: int = 0


def fit(training: Training, out: Path, record: Record, examples: Sized, load: Callable[[torch.dtype], Learner]) -> int:
    """Returns the number of steps done so far, and brings `record` up to date."""
    device = choose_device(training.device)
    if training.device not in (None, device.type):
        raise MircapsError(f"Give --device {device.type}, and choose among GPUs with CUDA_VISIBLE_DEVICES.")
    dtype = choose_dtype(training.dtype, device)
    transformers.set_seed(training.seed)
    # Small updates vanish in 16 bits, so weights that are trained are held in 32.
    learner = load(dtype if training.lora_rank else torch.float32)
    model = _trainable(learner, training.lora_rank or 0)
    arguments = _arguments(training, out, learner, len(examples), device, dtype)
    with without_bars(), ExitStack() as stack:
        if not training.lora_rank:
            stack.enter_context(_saving_own_names(model))
        watch = _Watch(training.max_minutes, stack)
        trainer: Any = transformers.Trainer(
            model,
            arguments,
            learner.collate,
            examples,
            callbacks=[watch, _Validation(learner, out, record, dtype)],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        # Some of these models accept a token count and ignore it, which would leave accumulated losses unscaled.
        trainer.model_accepts_loss_kwargs = False
        if arguments.should_save:
            save_record(out, record)
        if checkpoint := last_checkpoint(out):
            _refuse_if_partial(checkpoint, model.num_parameters(only_trainable=bool(training.lora_rank)))
        try:
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except RuntimeError as error:
            # `torch.save` does not pass on why a write failed.
            if re.search("file write failed|unexpected pos|open file failed|iostream error", str(error)):
                raise MircapsError(
                    f"A checkpoint could not be written to {out}, most likely because its disk is full. "
                    "Free some space, then run the same command again: it goes on from the last checkpoint."
                ) from error
            if not is_out_of_memory(error):
                raise
            raise MircapsError(
                "The device ran out of memory. Add --gradient-checkpointing, or start anew with a smaller "
                "--batch-size and a larger --accumulate."
            ) from error
    state = trainer.state
    record.total_steps = state.global_step if record.stopped_early else state.max_steps
    record.finished = state.global_step >= record.total_steps
    record.losses = {entry["step"]: entry["loss"] for entry in state.log_history if "loss" in entry}
    if arguments.should_save:
        if record.finished:
            if record.scores:
                best = best_weights(out, best_step(record.scores))
                model.load_state_dict(torch.load(best, "cpu", weights_only=True))
            with without_bars():
                (model.merge_and_unload() if training.lora_rank else model).save_pretrained(out)
            learner.processor.save_pretrained(out)
        save_record(out, record)
    return int(state.global_step)


def _refuse_if_partial(checkpoint: Path, expected: int) -> None:
    """`Trainer` would go on with the base model's weights in place of those that are lacking."""
    stored = 0
    for path in checkpoint.glob("*.safetensors"):
        with suppress(SafetensorError):
            stored += sum(weight.numel() for weight in load_file(path).values())  # mapped, not read
    if stored < expected:
        raise MircapsError(f"{checkpoint} lacks weights. Delete it, and run the same command again.")


@contextmanager
def _saving_own_names(model: Any) -> Iterator[None]:
    """Many models save weights under older names. `Trainer` resumes without those, and so would undo their training."""
    model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
    try:
        yield
    finally:
        del model.save_pretrained


def _trainable(learner: Learner, lora_rank: int) -> Any:
    model = learner.model

    def is_frozen(name: str) -> bool:
        return any(part in name for part in learner.frozen)

    if not lora_rank:
        for name, weight in model.named_parameters():
            weight.requires_grad_(weight.requires_grad and not is_frozen(name))
        return model
    import peft

    # An output layer may share its weights with the embeddings, which a merge would change too.
    shared = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    targets = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and id(module.weight) not in shared
        if module is not model.get_output_embeddings()
        and not is_frozen(name)
        and set(name.split(".")).isdisjoint(learner.in_full)
    ]
    config = peft.LoraConfig(
        r=lora_rank, lora_alpha=2 * lora_rank, target_modules=targets, modules_to_save=list(learner.in_full) or None
    )
    return peft.get_peft_model(model, config)


def _arguments(
    training: Training, out: Path, learner: Learner, examples: int, device: torch.device, dtype: torch.dtype
) -> Any:
    on_cpu, processes = device.type == "cpu", int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    workers = 0 if on_cpu else min(8, thread_count() // processes)
    arguments: Any = transformers.TrainingArguments(
        str(out),
        max_steps=training.steps or -1,
        num_train_epochs=training.epochs or 1,
        per_device_train_batch_size=training.batch_size or 1,
        gradient_accumulation_steps=training.accumulate,
        learning_rate=training.learning_rate or 0,
        lr_scheduler_type="cosine",
        warmup_steps=training.warmup or 0,
        weight_decay=learner.weight_decay,
        max_grad_norm=learner.max_grad_norm,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu=on_cpu,
        seed=training.seed,
        activation_checkpointing=training.gradient_checkpointing,
        activation_checkpointing_kwargs={"use_reentrant": False},
        ddp_find_unused_parameters=True,
        dataloader_num_workers=workers if training.workers is None else training.workers,
        dataloader_pin_memory=device.type == "cuda",
        save_steps=training.save_every,
        save_total_limit=2,
        logging_nan_inf_filter=False,
        remove_unused_columns=False,
        label_names=["labels"],
        disable_tqdm=True,
        report_to="none",
    )
    per_step = arguments.per_device_train_batch_size * training.accumulate * arguments.world_size
    steps = training.steps or examples * arguments.num_train_epochs / per_step
    arguments.logging_steps = math.ceil(steps / _LOSSES_LOGGED)
    # Left alone, one process would spread each batch over every GPU, which breaks inputs that are not one row each.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


class _Validation(transformers.TrainerCallback):
    """Its state is the record's `scores`, which may be ahead of the checkpoint that a run resumes from."""

    def __init__(self, learner: Learner, out: Path, record: Record, dtype: torch.dtype) -> None:
        self._learner, self._out, self._record, self._dtype = learner, out, record, dtype

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        learner, scores, step = self._learner, self._record.scores, state.global_step
        if not learner.validate or not (float(state.epoch).is_integer() or step == state.max_steps):
            return
        if step not in scores:
            learner.model.eval()
            with torch.no_grad(), torch.autocast(args.device.type, self._dtype, self._dtype != torch.float32):
                score = learner.validate()
            learner.model.train()
            scores[step] = score
            is_best = best_step(scores) == step
            if args.should_save:
                # In this order, the record's best step has whole weights whenever a kill comes.
                if is_best:
                    torch.save(learner.model.state_dict(), best_weights(self._out, step))
                save_record(self._out, self._record)
                if is_best:
                    delete_best_weights(self._out, but=step)
        best = best_step(scores)
        waited = sum(best < each <= step for each in scores)
        if 0 < learner.patience <= waited and step < state.max_steps:
            self._record.stopped_early = control.should_training_stop = control.should_log = True
            control.should_save = False  # resumed from this step, the run would go on past it


class _Watch(transformers.TrainerCallback):
    """Shows progress, stops when time is up, and refuses to go on from a loss that is no number."""

    def __init__(self, max_minutes: float | None, stack: ExitStack) -> None:
        self._deadline, self._stack = time.monotonic() + 60 * (max_minutes or math.inf), stack
        self._advance: Callable[[int], None] = lambda _: None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._advance = self._stack.enter_context(progress("Training steps", state.max_steps))
            self._advance(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._advance(1)
        late = torch.tensor(float(time.monotonic() > self._deadline))
        if self._deadline < math.inf and torch.distributed.is_initialized():
            torch.distributed.all_reduce(late := late.to(args.device))  # all must stop at the same step
        control.should_training_stop |= bool(late)
        # A loss is logged before each checkpoint, so that ruined weights never replace good ones.
        control.should_save |= bool(late)
        control.should_log |= control.should_save
        # Resumed from a checkpoint of the last step, `Trainer` would take one more.
        control.should_save &= state.global_step < state.max_steps

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if not math.isfinite(logs.get("loss", 0)):
            raise MircapsError(
                f"The loss at step {state.global_step} is {logs['loss']}: training has diverged. "
                "Start anew with a lower --learning-rate, or with --dtype float32."
            )
