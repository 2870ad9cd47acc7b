"""What a user should be warned of."""

from __future__ import annotations

from collections.abc import Iterator

from hf_emonavi.control.controller import Control, has_fallback_rate
from hf_emonavi.control.options import Options


def troubles(control: Control, automatic: bool, options: Options) -> Iterator[str]:
    if control.signed and not options.signed_loss:
        found = f"a rate of {options.fallback_lr:g}" if has_fallback_rate(control) else "the first losses for its rate"
        rate = found if automatic else "the given rate"
        yield f"EmoNAVI saw a negative loss, which its rule cannot read. It now uses {rate} and a gain of 1."
    if control.stalled >= 32:
        yield "EmoNAVI's gain has been below 0.01 for 32 steps, so learning has stalled. Set min_gain."
    if control.stop.diverging:
        yield "EmoNAVI sees a diverging run: the training loss is rising, and is above its start."
