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


def weights(signal: Signal, options: Options) -> tuple[float, float]:
    """Those of the next loss in S and in L."""
    # The paper starts both averages at the first loss, where the long one lingers; ours start as plain means.
    start = 1 / (signal.count + 1) if options.signal == "scale_free" or not signal.count else 0.0
    return max(SHORT_RATE, start), max(LONG_RATE, start)


def advance(signal: Signal, loss: float, options: Options) -> Signal:
    quickly, slowly = weights(signal, options)
    short = signal.short + quickly * (loss - signal.short)
    long = signal.long + slowly * (loss - signal.long)
    unit = {"scale_free": abs(long), "relative": max(abs(long), 1e-5), "absolute": 1.0}[options.signal]
    sigma = scalar.tanh(options.alpha * (short - long) / unit) if unit else 0.0
    return Signal(signal.count + 1, short, long, sigma)


def gain(sigma: float, options: Options) -> float:
    return max(1 - abs(sigma), options.min_gain)
