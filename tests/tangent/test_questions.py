"""The three questions, on maps whose answers are known."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_emonavi.tangent import follow, trace


def verdicts(result):
    return [
        answer.verdict for answer in (result.base_convergence, result.tangent_stability, result.limit_compatibility)
    ]


def randoms(seed, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


@settings(max_examples=8)
@given(seed=st.integers(0, 999))
def test_a_contractive_map_lifts_to_its_tangent(seed):
    matrix, push, start = randoms(seed, (4, 4), (4,), (4,))
    matrix *= 0.7 / torch.linalg.matrix_norm(matrix, 2)

    def update(z, theta, step):  # the last term dies out, so A and b only converge
        return torch.tanh(matrix @ z + theta * push) + 0.5**step * theta * z.sin()

    result = follow(update, lambda theta: start, 0.4, 100)
    slopes = 1 - result.value["z"] ** 2
    expected = torch.linalg.solve(torch.eye(4) - slopes[:, None] * matrix, slopes * push)
    torch.testing.assert_close(result.tangent["z"], expected)
    assert verdicts(result) == ["yes", "yes", "yes"]
    assert result.growth_rate < math.log(0.7)


def test_quadratic_follow_the_regularised_leader():
    factors, pulls = randoms(0, (3, 3, 3), (3, 3))

    def terms(theta, step):  # three quadratics in turn
        return factors[step % 3] @ factors[step % 3].T * theta, pulls[step % 3] * theta**2

    def update(z, theta, step):
        curvature, pull = terms(theta, step)
        h, p = z["h"] + curvature + torch.eye(3), z["p"] + pull  # the identity is the floor
        return {"h": h, "p": p, "x": -torch.linalg.solve(h, p)}

    zero = torch.zeros(3, dtype=torch.float64)
    result = follow(update, lambda theta: {"h": zero.diag(), "p": zero, "x": zero}, 0.5, 300, lambda z: {"x": z["x"]})
    h_dot, p_dot = (factors @ factors.mT).mean(0), pulls.mean(0)
    h, p = 0.5 * h_dot + torch.eye(3), 0.25 * pulls.mean(0)
    x = -torch.linalg.solve(h, p)
    torch.testing.assert_close(result.value["x"], x)
    torch.testing.assert_close(result.tangent["x"], -torch.linalg.solve(h, p_dot + h_dot @ x))
    assert "no" not in verdicts(result)


def sequence(term, theta, steps=200):
    return follow(lambda z, theta, step: term(theta, step + 1), lambda theta: 0 * theta, theta, steps)


def test_a_run_can_converge_while_its_tangent_grows():
    result = sequence(lambda theta, t: 1 + 0.9**t * torch.sin((theta - 1) * 1.2**t), 1.0)
    assert verdicts(result) == ["yes", "no", "no"]
    assert result.growth_rate == pytest.approx(math.log(1.08))


def test_or_while_its_tangent_stays_bounded_and_never_settles():
    result = sequence(lambda theta, t: 1 + (-0.5) ** t * torch.sin(theta * 2.0**t), 0.0)
    assert verdicts(result) == ["yes", "yes", "no"]


def test_a_tangent_can_converge_and_not_to_the_derivative_of_the_limit():
    # The limit is 0 for every θ, but ever more slowly near θ = 0, where each step has a slope of 1.
    result = follow(lambda z, theta, step: z / (1 + 400 * theta**2), lambda theta: theta, 0.0, 400)
    assert result.tangent["z"] == 1
    assert verdicts(result) == ["yes", "yes", "no"]


def test_chaos_has_its_lyapunov_exponent():
    result = follow(lambda z, theta, step: 4 * z * (1 - z), lambda theta: theta, 0.3, 400)
    assert verdicts(result) == ["no", "no", "undecided"]
    assert result.growth_rate == pytest.approx(math.log(2), abs=0.05)


def test_too_short_a_run_or_too_slow_a_drift_decides_nothing():
    assert verdicts(sequence(lambda theta, t: theta / t, 1.0, steps=4)) == ["undecided"] * 3
    assert verdicts(sequence(lambda theta, t: theta * math.log(t), 1.0)) == ["undecided"] * 3


def test_the_reddi_sequence_runs_away():
    def loss_of(params, step):
        q = (1 + params["w"] ** 2).sqrt()
        return 2 / 3 * q.detach() + (4, -1, -1)[step % 3] * (q - q.detach())

    start = {"w": torch.tensor(30.0, dtype=torch.float64)}  # far out, where the gradient no longer depends on w
    result = trace(loss_of, start, 240, preset="paper", betas=(0, 1 / 17), weight_decay=0, alpha=0, lr=0.1)
    assert result.value["w"] > 35
    assert result.tangent["w"].item() == pytest.approx((result.value["w"].item() - 30) / 0.1, rel=1e-3)
    assert verdicts(result) == ["no", "no", "undecided"]


def test_the_optimizer_on_a_problem_that_it_solves():
    def loss_of(params, step):
        return 1 + (params["w"] - 2).square().sum()

    # An eps this large makes the step a plain gradient step, and the decay then shifts the limit.
    options = {"preset": "paper", "lr": 0.5, "eps": 5.0, "betas": (0.5, 0.5), "alpha": 0, "weight_decay": 0.1}
    result = trace(loss_of, {"w": torch.full((1,), 1.7, dtype=torch.float64)}, 1000, wrt="weight_decay", **options)
    assert verdicts(result) == ["yes", "yes", "yes"]
