"""The loss signal: two averages of the loss, the emotional scalar σ between them, and the gain."""

from __future__ import annotations

from dataclasses import dataclass

from hf_emonavi.control import scalar
from hf_emonavi.control.options import Options

SHORT_RATE = 0.3
LONG_RATE = 0.01


@dataclass(frozen=True)
class Signal:
    count: int = 0  # losses seen
    short: float = 0.0  # S
    long: float = 0.0  # L
    sigma: float = 0.0


def advance(signal: Signal, loss: float, options: Options) -> Signal:
    count = signal.count + 1
    # The paper starts both averages at the first loss, where the long one lingers; ours start as plain means.
    start = 1 / count if options.signal == "scale_free" or count == 1 else 0.0
    short = signal.short + max(SHORT_RATE, start) * (loss - signal.short)
    long = signal.long + max(LONG_RATE, start) * (loss - signal.long)
    unit = {"scale_free": abs(long), "relative": max(abs(long), 1e-5), "absolute": 1.0}[options.signal]
    sigma = scalar.tanh(options.alpha * (short - long) / unit) if unit else 0.0
    return Signal(count, short, long, sigma)


def gain(sigma: float, options: Options) -> float:
    return max(1 - abs(sigma), options.min_gain)
