"""`emonavi export`: a GGUF file and an Ollama Modelfile that answer as the run did."""

import argparse
import logging
import shlex
import shutil
import statistics
import tempfile
from pathlib import Path

from datasets import Dataset

from hf_emonavi import console
from hf_emonavi.engines.hardware import OVERFLOW_IN_FP16
from hf_emonavi.errors import UserError
from hf_emonavi.models import stopping, system_prompt
from hf_emonavi.models.base import BaseModel
from hf_emonavi.models.llama_cpp import LlamaCpp, Server
from hf_emonavi.models.modelfile import modelfile
from hf_emonavi.recipes.merge import copy_companions, fold
from hf_emonavi.runs import check, checkpoints
from hf_emonavi.runs.card import last_part
from hf_emonavi.runs.records import EXAMPLES
from hf_emonavi.runs.trained import Trained, open_trained, require_base
from hf_emonavi.tasks.causal import Causal

logger = logging.getLogger(__name__)

GGUF, MODELFILE = "model.gguf", "Modelfile"
SCORED_TOKENS = 4096


def export(args: argparse.Namespace) -> None:
    llama = LlamaCpp.find(args.llama_cpp)
    if args.quantize and args.quantize not in (types := llama.types()):
        raise UserError(f"--quantize {args.quantize} is not among llama.cpp's types: {', '.join(types)}.")
    trained, out = open_trained(args.run, args.model_name_or_path, args.trust_remote_code), args.output_dir
    _require_exportable(trained, args)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", out.absolute()) as temporary:
        whole = _whole_model(trained, Path(temporary, "model"))
        chat = bool(whole.tokenizer.chat_template) and trained.record.chat is not False
        text = modelfile(GGUF, whole.tokenizer, chat, stopping.eos_ids(whole.generation_config()))
        logger.info("Converting with llama.cpp.")
        plain = "BF16" if whole.config.model_type.startswith(OVERFLOW_IN_FP16) else "F16"
        files = {kind: Path(temporary, f"{kind}.gguf") for kind in (plain, args.quantize or plain)}
        llama.convert(Path(whole.name), files[plain], plain.lower(), last_part(args.run))
        if len(files) > 1:
            llama.quantize(files[plain], files[args.quantize], args.quantize)
        try:
            mismatch = _compare(llama, whole, files, chat)
        finally:
            files[args.quantize or plain].replace(out / GGUF)
            (out / MODELFILE).write_text(text, encoding="utf-8")
    if mismatch:
        raise UserError(f"{out / GGUF} is not the model that was trained: {mismatch}. All is kept.")
    logger.info("Saved in %s. To serve it, run one of:", out)
    logger.info("  llama-server --jinja --model %s", shlex.quote(str(out / GGUF)))
    logger.info("  ollama create mine --file %s && ollama run mine", shlex.quote(str(out / MODELFILE)))


def _require_exportable(trained: Trained, args: argparse.Namespace) -> None:
    if trained.task.auto != "CausalLM":
        raise UserError(f"{args.run} is for {trained.task.title}, and only causal language models are exported.")
    if not (trained.adapter or trained.base.is_local):
        raise UserError(f"{args.run} is not a folder. Download it first.")
    for path in (args.output_dir / GGUF, args.output_dir / MODELFILE):
        if path.exists() and not args.overwrite_output_dir:
            raise UserError(f"{path} exists. Choose another --output_dir, or add --overwrite_output_dir.")
    if trained.adapter:
        require_base(trained.adapter, trained.base)


def _whole_model(trained: Trained, folder: Path) -> BaseModel:
    folder.mkdir()
    if trained.adapter:
        logger.info("Folding the adapter into its base.")
        copy_companions([trained.adapter], folder)
        if mismatch := fold(trained, trained.adapter, None, folder):
            raise UserError(f"The fold is not the adapter's model: {mismatch}.")
    else:
        checkpoints.link_model(Path(trained.base.name), folder)
        for examples in Path(trained.base.name).glob(EXAMPLES):
            shutil.copy(examples, folder)
    system_prompt.save_default(folder, trained.record.system, trained.base.trust_remote_code)
    return BaseModel(str(folder), trust_remote_code=trained.base.trust_remote_code)


def _compare(llama: LlamaCpp, whole: BaseModel, files: dict[str, Path], chat: bool) -> str | None:
    """Show the scores of each file. The first is not quantized, so it must be the model; returns how it is not."""
    examples = check.kept_examples(Path(whole.name), Causal(), whole.tokenizer, SCORED_TOKENS)
    expected = check.row_losses(whole.load(Causal(), dtype="auto")[0], Causal(), whole.tokenizer, examples)
    rows = "held-out" if Path(whole.name, EXAMPLES).is_file() else "made-up"
    table = [[f"{len(examples)} {rows} examples", "loss", "exact match", "size"]]
    table.append(["before the export", f"{statistics.fmean(expected):.4f}"])
    means, mismatch = list[float](), None
    for kind, file in files.items():
        with llama.serving(file, max(examples["length"]) + 1) as server:
            losses, right = zip(*map(server.score, examples), strict=True)
            if not means:
                mismatch = check.loss_mismatch(expected, losses, exact=False)
                mismatch = mismatch or (_prompt_mismatch(server, whole, examples) if chat else None)
        means.append(statistics.fmean(losses))
        table.append(
            [kind, f"{means[-1]:.4f}", f"{statistics.fmean(right):.1%}", f"{file.stat().st_size / 1e6:,.0f} MB"]
        )
    logger.info("\n%s\n", console.table(table))
    if len(means) > 1:
        logger.info("Quantizing changed the loss by %+.4f.", means[1] - means[0])
    return mismatch


def _prompt_mismatch(server: Server, whole: BaseModel, examples: Dataset) -> str | None:
    messages = [{"role": "user", "content": (examples[0]["asked"] or check.TEXTS)[0]}]
    wanted = whole.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return None if server.prompt_tokens(messages) == wanted else "llama.cpp turns a chat into other tokens"
