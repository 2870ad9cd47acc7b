"""EmoNAVI's section of a model card."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from hf_emonavi.control.controller import has_fallback_rate
from hf_emonavi.control.options import Options
from hf_emonavi.optim import EmoNavi

HEADING = "## Optimizer: EmoNAVI"
_ALWAYS_SHOWN = ("betas", "eps", "weight_decay", "max_grad_norm", "alpha", "average")
_NEVER_SHOWN = ("lr", "fallback_lr", "signed_loss", "path", "synchronize")


def describe_rate(optimizer: EmoNavi) -> str:
    options = optimizer.options
    if options.signed_loss or has_fallback_rate(optimizer.control):
        rate = options.fallback_lr if options.lr is None else options.lr
        return f"fixed rate {rate:g} with a gain of 1, as this loss has no floor at 0"
    return "automatic rate" if options.lr is None else f"fixed rate {options.lr:g} times the gain"


def section(optimizer: EmoNavi, schedule: str, stopped: bool) -> str:
    control, defaults = optimizer.control, asdict(Options())
    shown = [
        f"`{name}={value}`"
        for name, value in asdict(optimizer.options).items()
        if name in _ALWAYS_SHOWN or (name not in _NEVER_SHOWN and value != defaults[name])
    ]
    lines = [
        f"- Rate: {describe_rate(optimizer)}; the last was {optimizer.telemetry()['base_lr']:.3g}",
        f"- Schedule: {schedule}",
        f"- Settings: {', '.join(shown)}",
        f"- Weights: {'the running average of the run' if optimizer.options.average else 'not averaged'}",
        f"- Steps left out: {control.skips.total}",
    ]
    if stopped and optimizer.should_stop:
        lines.append(f"- Stopped automatically: {optimizer.stop_reason}")
    return "\n".join([HEADING, "", "Trained with EmoNAVI, by the `hf-emonavi` package.", "", *lines, ""])


def append(folder: str, text: str) -> None:
    """Add the section to the card in `folder`, unless the trainer wrote none or kept an earlier one."""
    path = Path(folder, "README.md")
    if path.is_file() and HEADING not in (written := path.read_text(encoding="utf-8")):
        path.write_text(f"{written.rstrip()}\n\n{text}", encoding="utf-8")
