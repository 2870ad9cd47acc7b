"""The recipe and its rivals, each in a process of its own, on the same rows.

The processes take turns at each step, so that other work on the machine slows all alike. On one thread of a CPU the
clock is processor time. All compute in bf16 if the device has it, and else in fp32, since emulated bf16 is ten times
slower. They train LoRA of rank 16 on all linear layers, or all weights, which stay in fp32.
"""

import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

Pair = tuple[str, str]  # A prompt, and its reply or class.
WARM_UP = 2
MAX_LENGTH = 1024


@dataclass(frozen=True)
class Course:
    model: str
    rows: list[Pair]  # One epoch of them is run.
    held_out: list[Pair]  # For the recipe's own use.
    batch: int
    full: bool = False
    classify: bool = False
    test: list[Pair] = field(default_factory=list)  # Scored when asked, with the clock stopped.

    @property
    def steps(self) -> int:
        return len(self.rows) // self.batch


class Lap(NamedTuple):
    seconds: float
    tokens: int  # Without padding.
    peak_bytes: int


Contender = Callable[[Course, str], None]


def recipe(course: Course, folder: str, flags: tuple[str, ...] = ()) -> None:
    from hf_emonavi import cli

    keys = ("text", "label") if course.classify else ("prompt", "response")
    argv = ["full" if course.full else "lora", "--model_name_or_path", course.model, "--output_dir", f"{folder}/run"]
    for name, rows in (("train_file", course.rows), ("eval_file", course.held_out)):
        path = Path(folder, f"{name}.json")
        path.write_text(json.dumps([dict(zip(keys, row, strict=True)) for row in rows]), encoding="utf-8")
        argv += [f"--{name}", str(path)]
    argv += ["--max_steps", str(course.steps), "--per_device_train_batch_size", str(course.batch)]
    cli.main([*argv, "--eval_answers", "0", *flags])


def has_bf16() -> bool:
    import torch

    from hf_emonavi.engines import hardware

    return hardware.gpu_has_bf16() if torch.cuda.is_available() else hardware.cpu_has_bf16()


def frozen_dtype() -> str:
    return "bfloat16" if has_bf16() else "float32"


def _arguments(course: Course) -> dict[str, Any]:
    import torch

    given = {"bf16": has_bf16(), "use_cpu": not torch.cuda.is_available(), "gradient_checkpointing": False}
    given |= {"max_steps": course.steps, "per_device_train_batch_size": course.batch, "warmup_steps": 0.1}
    return given | {"disable_tqdm": True, "save_strategy": "no"}


def _lora(course: Course) -> Any:
    from peft import LoraConfig

    kind = "SEQ_CLS" if course.classify else "CAUSAL_LM"
    return None if course.full else LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type=kind)


def trl(course: Course, folder: str, **settings: Any) -> None:
    import torch
    from datasets import Dataset
    from transformers.utils import is_flash_attn_2_available
    from trl import SFTConfig, SFTTrainer

    loading = {"dtype": "float32" if course.full else frozen_dtype()}
    if torch.cuda.is_available() and is_flash_attn_2_available():
        loading["attn_implementation"] = "flash_attention_2"
    rows = Dataset.from_list([{"prompt": f"{prompt}\n", "completion": reply} for prompt, reply in course.rows])
    config = SFTConfig(folder, model_init_kwargs=loading, **_arguments(course) | settings)
    SFTTrainer(course.model, config, train_dataset=rows, peft_config=_lora(course)).train()


def trainer(course: Course, folder: str, **settings: Any) -> None:
    """A classifier under the stock Trainer, which pads each batch to its longest row."""
    from peft import get_peft_model
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

    tokenizer, names = AutoTokenizer.from_pretrained(course.model), sorted({label for _, label in course.rows})
    model = AutoModelForSequenceClassification.from_pretrained(course.model, num_labels=len(names))
    model = model if course.full else get_peft_model(model, _lora(course))
    rows = [{**tokenizer(text), "label": names.index(label)} for text, label in course.rows]
    arguments = TrainingArguments(folder, **_arguments(course) | settings)
    Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()


def _test_loss(course: Course, model: Any, tokenizer: Any, optimizer: Any) -> float:
    """Of the weights that the run would give if it ended now, by one function for all contenders."""
    import torch

    from hf_emonavi.data.batches import Padding
    from hf_emonavi.data.tokens import IGNORED

    eos, total, count = tokenizer.eos_token_id, 0.0, 0
    pairs = [(tokenizer.encode(f"{prompt}\n"), [*tokenizer.encode(reply), eos]) for prompt, reply in course.test]
    pad = Padding(eos)
    pairs.sort(key=lambda pair: sum(map(len, pair)))
    optimizer.eval()  # EmoNAVI shows its average until the next step.
    with torch.no_grad(), torch.random.fork_rng([]):
        for part in (pairs[at : at + 4] for at in range(0, len(pairs), 4)):
            labels = [[IGNORED] * len(prompt) + reply for prompt, reply in part]
            batch = pad.inputs([prompt + reply for prompt, reply in part]) | {"labels": pad(labels, IGNORED)}
            tokens = sum(len(reply) for _, reply in part)
            total += tokens * float(model.eval()(**{key: value.to(model.device) for key, value in batch.items()}).loss)
            count += tokens
    model.train()
    return total / count


def _contend(contender: Contender, course: Course, pipe: Connection) -> None:
    """Report each lap, and then do as told: step, score or stop."""
    import torch
    from transformers import Trainer
    from transformers.trainer_callback import CallbackHandler

    on_gpu, batches = torch.cuda.is_available(), []
    clock = time.process_time if torch.get_num_threads() == 1 and not on_gpu else time.perf_counter
    start, begin, end = clock(), CallbackHandler.on_step_begin, CallbackHandler.on_step_end

    def report(handler: CallbackHandler) -> None:
        nonlocal start
        if on_gpu:
            torch.cuda.synchronize()
        seconds, resident = clock() - start, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        tokens = sum(int(one.get("attention_mask", torch.ones_like(one["input_ids"])).sum()) for one in batches)
        pipe.send(Lap(seconds, tokens, torch.cuda.max_memory_allocated() if on_gpu else resident))
        while (order := pipe.recv()) == "score":
            pipe.send(_test_loss(course, handler.model, handler.processing_class, handler.optimizer))
        if order == "stop":
            raise SystemExit
        start = clock()

    def on_step_begin(handler: CallbackHandler, args: Any, state: Any, *rest: Any) -> Any:
        if state.global_step == 0:
            report(handler)
        return begin(handler, args, state, *rest)

    def on_step_end(handler: CallbackHandler, *rest: Any) -> Any:
        control = end(handler, *rest)
        report(handler)
        batches.clear()
        return control

    def on_train_begin(handler: CallbackHandler, *rest: Any, stock: Any = CallbackHandler.on_train_begin) -> Any:
        nonlocal start
        start = clock()
        return stock(handler, *rest)

    def get_batch_samples(*args: Any, stock: Any = Trainer.get_batch_samples) -> Any:
        found = stock(*args)
        batches.extend(found[0])
        return found

    CallbackHandler.on_train_begin = on_train_begin
    CallbackHandler.on_step_begin, CallbackHandler.on_step_end = on_step_begin, on_step_end
    Trainer.get_batch_samples = get_batch_samples
    with tempfile.TemporaryDirectory() as folder:
        contender(course, folder)


class Runner:
    """`laps` has the work between loading and the first step, such as a first evaluation, and then each step."""

    def __init__(self, contender: Contender, course: Course) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_contend, args=(contender, course, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.laps: list[Lap] = [self._pipe.recv()]

    def _ask(self, order: str) -> Any:
        self._pipe.send(order)
        return self._pipe.recv()

    def step(self) -> None:
        self.laps.append(self._ask("step"))

    def score(self) -> float:
        return float(self._ask("score"))

    def stop(self) -> None:
        self._pipe.send("stop")
        self._process.join()

    def seconds(self, steps: int) -> float:
        return sum(lap.seconds for lap in self.laps[: 1 + steps])

    def tokens_per_second(self) -> float:
        timed = self.laps[1 + WARM_UP :]
        return sum(lap.tokens for lap in timed) / sum(lap.seconds for lap in timed)


def race(
    contenders: dict[str, Contender], course: Course, after_step: Callable[[int, dict[str, Runner]], None] | None = None
) -> dict[str, Runner]:
    runners = {name: Runner(contender, course) for name, contender in contenders.items()}
    for step in range(1, course.steps + 1):
        for runner in runners.values():
            runner.step()
        if after_step:
            after_step(step, runners)
    for runner in runners.values():
        runner.stop()
    return runners


def speeds(runners: dict[str, Runner]) -> dict[str, dict[str, float]]:
    """The first runner is ours."""
    ours = next(iter(runners.values())).tokens_per_second()
    return {
        name: {
            "Tokens per second": runner.tokens_per_second(),
            "Ours over it": ours / runner.tokens_per_second(),
            "Peak, GB": runner.laps[-1].peak_bytes / 1e9,
        }
        for name, runner in runners.items()
    }
