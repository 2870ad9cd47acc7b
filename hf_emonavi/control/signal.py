"""The loss signal: two averages of the loss, the emotional scalar σ between them, and the gain."""

from __future__ import annotations

from dataclasses import dataclass

from hf_emonavi.control import scalar
from hf_emonavi.control.options import Options

SHORT_RATE = 0.3
LONG_RATE = 0.01
RAISED = 2.0  # times L
PATIENCE = 16  # steps, after which a raised loss is the task's and not a burst's


@dataclass(frozen=True)
class Signal:
    count: int = 0  # losses seen
    short: float = 0.0  # S
    long: float = 0.0  # L
    sigma: float = 0.0
    last: float = 0.0  # the latest loss
    raised: int = 0  # steps in a row on which the last two losses were both far above L

    @property
    def in_burst(self) -> bool:
        return 0 < self.raised < PATIENCE


def weights(signal: Signal, options: Options) -> tuple[float, float]:
    """Those of the next loss in S and in L."""
    # The paper starts both averages at the first loss, where the long one lingers; ours start as plain means.
    start = 1 / (signal.count + 1) if options.signal == "scale_free" or not signal.count else 0.0
    return max(SHORT_RATE, start), max(LONG_RATE, start)


def advance(signal: Signal, loss: float, options: Options) -> Signal:
    quickly, slowly = weights(signal, options)
    ours = options.signal == "scale_free" and signal.count > 0
    # One hard batch must not raise S: momentum would carry its gradient into the very steps that the gain shortens.
    heard = min(loss, signal.last) if ours else loss
    raised = signal.raised + 1 if ours and heard > RAISED * signal.long > 0 else 0
    short = signal.short + quickly * (heard - signal.short)
    long = signal.long + slowly * (loss - signal.long)
    if raised:
        long = signal.long if raised < PATIENCE else short
    unit = {"scale_free": abs(long), "relative": max(abs(long), 1e-5), "absolute": 1.0}[options.signal]
    sigma = scalar.tanh(options.alpha * (short - long) / unit) if unit else 0.0
    return Signal(signal.count + 1, short, long, sigma, loss, raised)


def gain(sigma: float, options: Options) -> float:
    """The paper's gain falls whichever way the loss moves. Ours lets a falling loss fall."""
    return max(1 - (max(sigma, 0.0) if options.signal == "scale_free" else abs(sigma)), options.min_gain)
