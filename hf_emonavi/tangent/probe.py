"""`emonavi probe`: whether a short LoRA run is stable, and which way its rate should go."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hf_emonavi.control.members import MEMBERS
from hf_emonavi.control.rate import NOISE_WEIGHT
from hf_emonavi.errors import UserError
from hf_emonavi.tangent.short_run import SWEPT, Course, Probed, ShortRun
from hf_emonavi.trainer import is_emonavi, resolve
from hf_emonavi.training.job import Stage, prepare

DEFAULTS = {"max_steps": 32, "output_dir": "runs/probe"}
PLOT = "probe.png"
# In a calm run the distance travelled grows in proportion to the rate at most, which is a sensitivity of 1.
UNSTABLE = 3.0
FLAT = 0.005  # of the held-out loss, for a doubled rate
_CANNOT = {
    "load_in_4bit": "4-bit layers carry no tangent",
    "bf16": "it works in float32",
    "fp16": "it works in float32",
    "num_train_epochs": "give its length as --max_steps",
    "gradient_accumulation_steps": "it takes one batch a step",
    "lr_scheduler_type": "it holds the rate steady",
    "warmup_steps": "it holds the rate steady",
}


def set_up(values: dict[str, Any]) -> tuple[ShortRun, dict[str, Any]]:
    """The run that these flags ask for, and its optimizer's options."""
    for key, reason in _CANNOT.items():
        if values.get(key):
            raise UserError(f"The probe takes no --{key}: {reason}.")
    job = prepare("lora", {**DEFAULTS, **values, "dtype": "float32"}, Stage())
    if job.task.needs_reference:
        raise UserError(f"The probe takes no rows for {job.task.title}.")
    if job.args.world_size > 1 or job.args.max_steps < 1:
        raise UserError("The probe runs on one process, for --max_steps of 1 or more.")
    options = resolve(job.args).options if is_emonavi(job.args.optim) else None
    if options is None or not MEMBERS[options.member].elementwise:
        names = ", ".join(f"emo{name}" for name, member in MEMBERS.items() if member.elementwise)
        raise UserError(f"The probe's --optim must be one of {names}.")
    return ShortRun(job, job.args.max_steps), asdict(options)


def examine(run: ShortRun, on_step: Callable[[], object], **options: Any) -> Probed:
    """Some models are unstable at every rate, so that alone does not show that the rate is too high."""
    probed = run.probe(on_step, **options)
    stable = probed.course.sensitivities[-1] < UNSTABLE and math.isfinite(probed.held_out_slope)
    return probed if stable else replace(probed, sweep=run.sweep(**options))


def direction(probed: Probed) -> str:
    """Which way the rate should go: "up", "down" or "nowhere"."""
    loss = probed.held_out_loss
    if sweep := probed.sweep:  # such runs differ by chance too, so all must point up
        gains = sweep.twice < (1 - FLAT) * loss and loss < min(sweep.start, sweep.tenth, sweep.half)
        return "up" if gains else "down"
    change = probed.held_out_slope * math.log(2) / loss
    return "nowhere" if abs(change) < FLAT else "down" if change > 0 else "up"


def smoothed_slopes(course: Course) -> list[float]:
    """The exact counterpart of κ: the slope of each step's loss, relative to the loss and smoothed as κ is."""
    smoothed = [0.0]
    for slope, loss in zip(course.loss_slopes, course.losses, strict=True):
        smoothed.append(smoothed[-1] + NOISE_WEIGHT * ((slope / loss if loss else 0.0) - smoothed[-1]))
    return smoothed[1:]


def kappa_correlation(course: Course) -> float | None:
    try:
        return statistics.correlation(course.kappas, smoothed_slopes(course))
    except (statistics.StatisticsError, ValueError):  # there is no κ without an average
        return None


def describe(probed: Probed) -> str:
    sensitivity, loss, traced = probed.course.sensitivities[-1], probed.held_out_loss, probed.trace
    moves = f"a rate 1% larger would shift its weights by {sensitivity:.2g}% of the distance they travelled"
    if (sweep := probed.sweep) is None:
        larger, smaller = (loss + probed.held_out_slope * math.log(factor) for factor in (1.25, 0.8))
        lines = [
            f"The run is stable: {moves}.",
            f"Held-out loss: {loss:.4f}. With a rate 25% larger, about {larger:.4f}; 20% smaller, about {smaller:.4f}.",
        ]
    else:
        lines = [
            f"The run is unstable: {moves}. Its slope then says nothing, so it was run at three more rates.",
            f"Held-out loss: {loss:.4f}, from {sweep.start:.4f}. "
            f"With twice the rate, {sweep.twice:.4f}; with half, {sweep.half:.4f}; with a tenth, {sweep.tenth:.4f}.",
        ]
    advice = {"up": "a larger rate would do better", "down": "use a smaller rate", "nowhere": "the rate is about right"}
    lines += [
        f"For a run of these {len(probed.course.losses)} steps, {advice[direction(probed)]}.",
        "",
        f"Has the run settled? {traced.base_convergence}",
        f"Does its tangent stay bounded? {traced.tangent_stability}",
        f"Is the tangent's limit the derivative of the run's limit? {traced.limit_compatibility}",
        f"Perturbations change by a factor of about {math.exp(traced.growth_rate):.3g} a step.",
    ]
    if (correlation := kappa_correlation(probed.course)) is not None:
        lines.append(
            f"The correlation of the automatic rate's own estimate, κ, with the exact slope: {correlation:.2f}"
        )
    return "\n".join(lines)


def plot(probed: Probed, path: Path) -> None:
    course, figure = probed.course, Figure(figsize=(10, 7), layout="constrained")
    (loss, sensitivity), (slopes, outlook) = figure.subplots(2, 2)
    steps = range(1, len(course.losses) + 1)
    loss.plot(steps, course.losses)
    loss.set(title="Training loss", xlabel="step")
    sensitivity.plot(steps, course.sensitivities)
    sensitivity.axhline(UNSTABLE, color="tab:red", linestyle=":", label="unstable above")
    sensitivity.set(title="Sensitivity of the weights to the rate", xlabel="step", yscale="log")
    sensitivity.legend()
    slopes.plot(steps, smoothed_slopes(course), label="exact")
    slopes.plot(steps, course.kappas, label="κ")
    slopes.axhline(0, color="grey", linewidth=0.5)
    slopes.set(title="Slope of the loss by the rate", xlabel="step", ylabel="below 0, a larger rate helps")
    slopes.legend()
    factors = [0.7 + 0.1 * tenth for tenth in range(8)]
    if probed.sweep:
        outlook.plot(SWEPT, probed.sweep[1:], "o")
    else:
        outlook.plot(factors, [probed.held_out_loss + probed.held_out_slope * math.log(f) for f in factors], "--")
    outlook.plot([1], [probed.held_out_loss], "o")
    outlook.set(title="Held-out loss, measured and predicted", xlabel="multiple of the rate")
    figure.savefig(path, dpi=110)
