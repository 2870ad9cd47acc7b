"""How a command or `finetune()` talks: through the log, with bars only where someone is watching."""

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence

# Warnings that ask nothing of the user. Two come from libraries that are merely installed.
_IDLE_WARNINGS = {
    "DeepSpeed": "Setting accelerator to CPU",
    "transformers.trainer_utils": "The tokenizer has new PAD/BOS/EOS",
    "bitsandbytes.backends.cpu.ops": "Failed to load CPU gemm_4bit",
}


def _is_of_use(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_IDLE_WARNINGS[record.name])


def is_watched() -> bool:
    """Whether messages go to a terminal or a notebook, where a line can be redrawn."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def harmless(text: str) -> str:
    """Spell out control characters, so that a model's or a file's text cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[harmless(str(cell)) for cell in row] for row in rows]
    widths = [max(len(row[at]) for row in cells if at < len(row)) + 3 for at in range(max(map(len, cells)))]
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class _StandardError(logging.Handler):
    """Writes above a progress bar instead of through it. A record marked as `output` goes to standard output."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # type: ignore[import-untyped]

        tqdm.write(self.format(record), file=sys.stdout if getattr(record, "output", False) else sys.stderr)


@contextlib.contextmanager
def showing_log() -> Iterator[None]:
    """Unless the caller has given this package's logger a handler, or a level, of their own."""
    logger = logging.getLogger("hf_emonavi")
    if logger.handlers:
        yield
        return
    for name in _IDLE_WARNINGS:
        logging.getLogger(name).addFilter(_is_of_use)
    level, propagate = logger.level, logger.propagate
    logger.handlers, logger.propagate = [_StandardError()], False
    logger.setLevel(level or (logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR))
    try:
        yield
    finally:
        logger.handlers, logger.propagate = [], propagate
        logger.setLevel(level)


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """No bars for loading and writing weights, and those for reading data only where someone is watching."""
    import datasets
    from transformers.utils import logging as transformers_logging

    def no_bar(factory: type, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        return factory(*args, **kwargs | {"disable": True})

    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        # PEFT says this at each save if it cannot reach the Hub. No recipe changes a vocabulary.
        warnings.filterwarnings("ignore", "Could not find a config file in .* vocabulary was not modified")
        stack.callback(transformers_logging.set_tqdm_hook, transformers_logging.set_tqdm_hook(no_bar))
        if not is_watched() and datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield
