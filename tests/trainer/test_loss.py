"""The loss that reaches the optimizer, the telemetry that comes back, and bad steps."""

import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import Trainer

from hf_emonavi import EmoNavi
from hf_emonavi.trainer import TrainingFailed, find_optimizer
from tests import tiny
from tests.devices import needs_gpu, on_each_device
from tests.distributed.worker import spoiling

KEYS = [
    f"emo/{key}" for key in ("sigma", "gain", "ema_short", "ema_long", "base_lr", "step_size", "settled", "skipped")
]


@pytest.fixture
def observed(monkeypatch):
    losses, observe = [], EmoNavi.observe
    monkeypatch.setattr(EmoNavi, "observe", lambda self, loss: (losses.append(loss), observe(self, loss))[1])
    return losses


@on_each_device
@pytest.mark.parametrize(("batch", "accumulation"), [(8, 1), (2, 4), (1, 8)])
def test_any_layout_equals_a_plain_loop_over_whole_batches(tmp_path, observed, batch, accumulation, device):
    data = tiny.rows(20)  # so the last window of each epoch is short
    made = tiny.trained(
        tmp_path,
        data=data,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        train_sampling_strategy="sequential",
        max_grad_norm=0.3,
        use_cpu=device == "cpu",
    )
    net = tiny.model()
    optimizer = EmoNavi(net.parameters(), max_grad_norm=0.3)
    norms = []
    for step in range(6):
        optimizer.zero_grad()
        optimizer.set_epoch(step // 3)
        loss = net(**torch.utils.data.default_collate(data[step % 3 * 8 :][:8])).loss
        loss.backward()
        norms.append(torch.nn.utils.get_total_norm([param.grad for param in net.parameters()]).item())
        optimizer.observe(loss.item())
        optimizer.step()
    optimizer.eval()
    assert observed[:6] == pytest.approx(observed[6:], abs=1e-5)
    assert tiny.logged(made, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert min(norms) > 0.3
    torch.testing.assert_close(tiny.weights(made.model), tiny.weights(net), rtol=0, atol=2e-5)


def test_a_model_without_loss_keywords_gives_the_loss_of_its_gradient(tmp_path, observed):
    class Line(torch.nn.Linear):
        def forward(self, x):
            return {"loss": (super().forward(x) + 100).mean()}

    net, data = Line(1, 1), [{"x": torch.tensor([float(value)])} for value in range(6)]
    expected = net(torch.tensor([[2.5]]))["loss"].item()
    made = tiny.trained(
        tmp_path, net=net, data=data, max_steps=1, per_device_train_batch_size=2, gradient_accumulation_steps=3
    )
    assert observed == pytest.approx([expected])
    assert tiny.logged(made, "grad_norm") == pytest.approx([math.hypot(2.5, 1)])


def test_a_trainer_that_hides_the_loss_fails_before_any_step(tmp_path):
    class Blind(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model, inputs)
            loss.backward()
            return loss.detach()

    made = tiny.trainer(tmp_path, cls=Blind, learning_rate=0.01)
    with pytest.raises(RuntimeError, match=r"accelerator\.backward"):
        made.train()
    assert torch.equal(tiny.weights(made.model), tiny.weights(tiny.model()))


def test_a_retry_with_a_smaller_batch_forgets_the_broken_window(tmp_path, observed):
    class Cramped(Trainer):
        calls = 0

        def training_step(self, model, inputs, num_items_in_batch=None):
            self.calls += 1
            if self.calls == 4:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, num_items_in_batch)

    made = tiny.trained(tmp_path, cls=Cramped, auto_find_batch_size=True, gradient_accumulation_steps=2)
    assert observed[1:] == pytest.approx(tiny.logged(made, "loss"), rel=1e-6)


def test_telemetry_reaches_callbacks_the_state_file_and_tensorboard(tmp_path):
    seen = []
    callback = tiny.at("on_log", lambda *_, logs, **__: seen.append(dict(logs)))
    made = tiny.trained(tmp_path, callbacks=[callback], report_to="tensorboard", save_strategy="steps", save_steps=6)
    history = json.loads((tmp_path / "checkpoint-6" / "trainer_state.json").read_text())["log_history"]
    (event_file,) = tmp_path.rglob("events.out.tfevents.*")
    events = EventAccumulator(str(event_file)).Reload()
    for key in KEYS:
        expected = tiny.logged(made, key)
        assert expected[-1] == find_optimizer(made).telemetry()[key.removeprefix("emo/")]
        assert [entry[key] for entry in seen[:6]] == [entry[key] for entry in history] == expected
        assert [event.value for event in events.Scalars(f"train/{key}")[:6]] == pytest.approx(expected)
    assert any(tiny.logged(made, "emo/sigma"))


@pytest.mark.parametrize("given", [{}, {"learning_rate": 0.02}, {"lr_scheduler_type": "cosine"}])
def test_the_logged_step_size_is_the_one_the_weights_moved_by(tmp_path, given):
    # With no momentum Adam's direction is the gradient's sign, so a weight moves by just the step size.
    path = [tiny.weights(tiny.model(dtype=torch.float64))]
    record = tiny.at("on_step_end", lambda *_, model, **__: path.append(tiny.weights(model)))
    net = tiny.model(dtype=torch.float64)
    net.register_forward_hook(lambda _, __, out: {"loss": out.loss * len(path)})  # the gain answers only a rise
    made = tiny.trained(
        tmp_path, net=net, callbacks=[record], optim_args="betas=(0, 0), eps=1e-16", max_steps=12, **given
    )
    moved = torch.stack(path).diff(dim=0).abs().amax(1).tolist()
    assert tiny.logged(made, "emo/step_size") == pytest.approx(moved, rel=1e-8)
    assert tiny.logged(made, "learning_rate") == tiny.logged(made, "emo/step_size")
    assert min(tiny.logged(made, "emo/gain")) < 0.9999


@pytest.mark.filterwarnings("ignore:EmoNAVI left out")
class TestBadSteps:
    @pytest.mark.parametrize("fault", ["loss", "gradient", "empty"])
    def test_one_is_counted_and_changes_nothing(self, tmp_path, fault):
        path = []
        record = tiny.at("on_step_end", lambda *_, model, **__: path.append(tiny.weights(model)))
        made = tiny.trained(tmp_path, cls=spoiling(Trainer, {3: fault}), callbacks=[record])
        assert tiny.logged(made, "emo/skipped") == [0, 0, 1, 1, 1, 1]
        assert tiny.logged(made, "emo/ema_long")[1] == tiny.logged(made, "emo/ema_long")[2]
        assert torch.equal(path[1], path[2])
        assert not torch.equal(path[2], path[3])

    def test_a_run_with_no_supervised_token_fails(self, tmp_path):
        data = [{**row, "labels": torch.full_like(row["labels"], -100)} for row in tiny.rows()]
        with pytest.raises(TrainingFailed, match="no supervised token"):
            tiny.trained(tmp_path, data=data)

    @pytest.mark.parametrize("saving", [{"save_strategy": "steps", "save_steps": 8}, {"save_strategy": "epoch"}])
    def test_if_they_persist_the_run_fails_and_keeps_its_last_good_checkpoint(self, tmp_path, saving):
        cls = spoiling(Trainer, dict.fromkeys(range(10, 100), "loss"))
        with pytest.raises(TrainingFailed, match=r"last 20 steps .* the loss was not finite"):
            tiny.trained(tmp_path, cls=cls, max_steps=100, save_total_limit=1, **saving)
        assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-8"]

    def test_a_perfect_fit_is_not_a_failure(self, tmp_path):
        class Hinge(torch.nn.Linear):
            def forward(self, x):
                return {"loss": (5 - super().forward(x)).relu().mean()}

        made = tiny.trained(tmp_path, net=Hinge(1, 1), data=[{"x": torch.ones(1)}] * 800, max_steps=100)
        assert tiny.logged(made, "emo/skipped")[-1] > 20

    def test_an_overflow_under_a_grad_scaler(self, tmp_path):
        made = tiny.trainer(tmp_path, cls=spoiling(Trainer, {3: "gradient"}))
        made.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)  # Accelerate has no fp16 on a CPU
        made.accelerator.unscale_gradients = lambda: made.accelerator.scaler.unscale_(find_optimizer(made))
        made.train()
        expected = tiny.trained(tmp_path, cls=spoiling(Trainer, {3: "gradient"}))
        assert made.accelerator.scaler.get_scale() == 512
        assert tiny.logged(made, "emo/skipped")[-1] == 1
        torch.testing.assert_close(tiny.weights(made.model), tiny.weights(expected.model))

    @pytest.mark.gpu
    @needs_gpu
    def test_real_fp16(self, tmp_path):
        made = tiny.trained(tmp_path, cls=spoiling(Trainer, {3: "gradient"}), fp16=True, use_cpu=False)
        expected = tiny.trained(tmp_path, cls=spoiling(Trainer, {3: "gradient"}), use_cpu=False)
        assert tiny.logged(made, "emo/skipped") == [0, 0, 1, 1, 1, 1]
        assert tiny.logged(made, "emo/step_size") == pytest.approx(tiny.logged(expected, "emo/step_size"), rel=0.01)
