"""Automatic optimization in a real Lightning Trainer."""

import json
import math

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics

import safetrain
from tests.helpers import assert_identical, is_finite

from .models import Classifier, Overflowing, Steps, batches, fit, loader, trainer_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def recorder():
    calls = []
    hooks = [name for name in dir(pl.Callback) if name.startswith("on_")]
    methods = {name: lambda *_, name=name, **__: calls.append(name) for name in hooks}
    return type("Recorder", (pl.Callback,), methods)(), calls


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1, "val_check_interval": 2},
        {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value", "precision": "64-true"},
    ],
    ids=["plain", "accumulated", "double"],
)
def test_a_healthy_run_is_stock_bit_for_bit_with_the_same_logs_and_hooks(tmp_path, device, settings):
    def run(stock):
        callback, calls = recorder()
        options = {"callbacks": [callback], "max_epochs": 2, "accelerator": device.type, **settings}
        return fit(tmp_path, Classifier(), batches(7), val=batches(1), stock=stock, **options), calls

    (stock, stock_calls), (ours, calls) = run(True), run(False)
    assert_identical(stock.state, ours.state)
    assert (ours.rows, calls) == (stock.rows, stock_calls)
    assert ours.protection.incidents == []


@pytest.mark.slow
def test_the_package_pytorch_lightning(tmp_path):
    import pytorch_lightning

    kind = type("Classifier", (Steps, pytorch_lightning.LightningModule), {})
    ours = fit(tmp_path, kind(), batches(4, bad=[3]), package=pytorch_lightning, logger=False)
    assert_identical(fit(tmp_path, Classifier(), batches(3), stock=True).state, ours.state)
    assert ours.protection.skipped == 1


@pytest.mark.parametrize("bad", [0, 2, 5])
def test_a_bad_window_is_as_if_it_had_not_come(tmp_path, device, bad):
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "accelerator": device.type}
    data = batches(6, bad=[bad, bad ^ 1])
    assert not is_finite(fit(tmp_path, Classifier(), data, stock=True, **settings).module)

    def module():
        made = Classifier()
        made.net[3].p = 0.0
        return made

    without = fit(tmp_path, module(), [b for at, b in enumerate(data) if at // 2 != bad // 2], stock=True, **settings)
    ours = fit(tmp_path, module(), data, **settings)
    assert_identical(without.state, ours.state)
    assert_identical(without.module.labels.compute(), ours.module.labels.compute())
    assert ours.rows[-1] | {"step": 0} == without.rows[-1] | {"step": 0}
    assert ours.rows[-1]["rows"] == 64
    assert [row for row in ours.rows[:-1] if row["step"] == bad // 2] == [
        {"step": bad // 2, "epoch": 0, "skipped_total": 1}
    ]
    (incident,) = ours.protection.incidents
    assert (incident.kind, incident.step, ours.protection.skipped) == ("bad_input", bad // 2, 1)
    assert json.loads((tmp_path / "incidents.jsonl").read_text())["kind"] == "bad_input"


def test_a_fault_in_training_step_gets_its_line_and_does_not_set_early_stopping_off(tmp_path):
    class Faulty(Classifier):
        def loss(self, logits, y):
            return super().loss(logits, y) + (logits.sigmoid().mean() * (self.global_step % 3 != 2)).log()

    seen = []
    look = pl.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, _, outputs, *__: seen.append(
            (float(outputs["loss"]), trainer.progress_bar_metrics["loss_step"])
        )
    )
    stopping = pl.callbacks.EarlyStopping("loss_step", patience=9)
    ours = fit(tmp_path, Faulty(), batches(3), max_epochs=2, callbacks=[look, stopping], log_every_n_steps=50)
    (incident,) = ours.protection.incidents
    assert (incident.file, incident.line) == (__file__, Faulty.loss.__code__.co_firstlineno + 1)
    assert (incident.op, incident.phase, incident.count) == ("log", "forward", 2)
    assert [math.isnan(loss) and math.isnan(shown) for loss, shown in seen] == [False, False, True] * 2
    assert [(row["step"], row["skipped_total"]) for row in ours.rows if "skipped_total" in row] == [
        (2, 1),
        (5, 2),
    ]
    assert ours.trainer.progress_bar_metrics["skipped_total"] == 2


def test_fp16_is_real_and_an_overflow_is_mended_for_training_and_evaluation(tmp_path, device):
    on_gpu = {"precision": "16-mixed", "accelerator": "cuda"}
    settings = on_gpu if device.type == "cuda" else {"protect": {"precision": "fp16"}}
    outputs = []
    look = pl.callbacks.LambdaCallback(on_train_batch_end=lambda _, __, out, *___: outputs.append(out))
    ours = fit(tmp_path, Overflowing(), batches(6), accumulate_grad_batches=2, callbacks=[look], **settings)
    exact = fit(tmp_path, Overflowing(), batches(6), accumulate_grad_batches=2, stock=True)
    assert (ours.protection.promoted, ours.protection.skipped) == (["net.2"], 0)
    assert all(each["loss"].isfinite() and each["logits"].dtype == torch.float16 for each in outputs[1:])
    assert ours.rows[-1] == pytest.approx(exact.rows[-1], rel=0.02)
    assert ours.module.labels.update_count == 6
    (predicted,) = ours.trainer.predict(ours.module, loader(batches(1)))
    assert predicted.dtype == torch.float16 and predicted.isfinite().all()
    for evaluate in (ours.trainer.validate, ours.trainer.test):
        assert math.isfinite(evaluate(ours.module, loader(batches(1)), verbose=False)[0]["val_loss"])
    assert "forward" not in vars(ours.module.net[2])


def test_hooks_see_true_gradients_and_their_changes_outlast_a_replay(tmp_path):
    class Steep(Classifier):
        def loss(self, logits, y):
            return super().loss(logits, y) * 1000

        def on_after_backward(self):
            self.net[0].bias.grad.zero_()

        def on_before_optimizer_step(self, optimizer):
            self.log("norm", torch.nn.utils.get_total_norm([p.grad for p in self.parameters()]))

    def norms(**options):
        done = fit(tmp_path, Steep(noisy=False), batches(4), accumulate_grad_batches=2, gradient_clip_val=1, **options)
        assert not done.module.net[0].bias.grad.any()
        return [row["norm"] for row in done.rows[:-1]]

    assert norms(protect={"precision": "fp16"}) == pytest.approx(norms(stock=True), rel=0.01)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true"])
def test_lightnings_half_precisions_learn_as_fp32_does(tmp_path, device, precision):
    settings = {"gradient_clip_val": 1.0, "accelerator": device.type}
    ours = fit(tmp_path, Classifier(noisy=False), batches(5, bad=[4]), precision=precision, **settings)
    exact = fit(tmp_path, Classifier(noisy=False), batches(4), stock=True)
    assert ours.rows[-1]["loss_epoch"] == pytest.approx(exact.rows[-1]["loss_epoch"], rel=0.02)
    assert ours.protection.skipped == 1 and is_finite(ours.module)


def test_a_bad_value_that_raises_is_skipped(tmp_path):
    class Sampling(Classifier):
        def loss(self, logits, y):
            return -torch.distributions.Categorical(logits=logits).log_prob(y).mean()

    with pytest.raises(ValueError, match="logits"):
        fit(tmp_path, Sampling(), batches(4, bad=[2]), stock=True)
    ours = fit(tmp_path, Sampling(), batches(6, bad=[2, 3, 4]), accumulate_grad_batches=2)
    assert (ours.protection.skipped, ours.rows[-1]["rows"], is_finite(ours.module)) == (1, 48, True)


def test_metrics_that_hooks_feed_count_trained_batches_once(tmp_path):
    class Hooked(Overflowing):
        def __init__(self):
            super().__init__()
            self.ended, self.validated = torchmetrics.SumMetric(), torchmetrics.SumMetric()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.ended.update(1)
            self.log("ended", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")

        def on_validation_end(self):
            self.validated.update(1)

    settings = {"accumulate_grad_batches": 2, "val_check_interval": 1, "num_sanity_val_steps": 0}
    ours = fit(tmp_path, Hooked(), batches(6, bad=[2, 3]), val=batches(1), protect={"precision": "fp16"}, **settings)
    assert (ours.module.ended.compute(), ours.rows[-1]["ended"], ours.module.validated.compute()) == (4, 4, 6)


def test_validation_in_the_middle_of_a_bad_window_sees_sound_statistics(tmp_path):
    settings = {"accumulate_grad_batches": 2, "val_check_interval": 1}
    ours = fit(tmp_path, Classifier(), batches(4, bad=[2]), val=batches(1), **settings)
    assert [math.isfinite(row["val_loss"]) for row in ours.rows if "val_loss" in row] == [True] * 4
    assert [incident.kind for incident in ours.protection.incidents] == ["bad_input"]


def test_returning_none_and_an_optimizer_step_of_ones_own_are_as_in_stock(tmp_path):
    class Own(Classifier):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in (1, 2, 3) else super().training_step(batch, batch_idx)

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer_closure() if batch_idx == 5 else optimizer.step(closure=optimizer_closure)

    stock, ours = (fit(tmp_path, Own(), batches(8), stock=each, accumulate_grad_batches=2) for each in (True, False))
    assert_identical(stock.state, ours.state)
    assert ours.protection.incidents == []


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="it came with Lightning 2.6")
def test_weight_averaging_waits(tmp_path):
    def averaged(data):
        return fit(tmp_path, Classifier(noisy=False), data, callbacks=[pl.callbacks.WeightAveraging()]).state

    data = batches(4, bad=[2])
    assert_identical(averaged(data), averaged(data[:2] + data[3:]))


def test_the_tuner_and_swa_give_what_they_give_in_stock(tmp_path):
    def run(protected):
        module = Classifier()
        trainer = trainer_for(tmp_path, max_epochs=3, callbacks=[pl.callbacks.StochasticWeightAveraging(0.01, 2)])
        protection = safetrain.protect(trainer) if protected else None
        found = pl.tuner.Tuner(trainer).lr_find(module, loader(batches(3)), num_training=8, update_attr=False)
        trainer.fit(module, loader(batches(3)))
        assert protection is None or protection.incidents == []
        return found.results, module.state_dict()

    assert_identical(run(False), run(True))


def test_a_second_fit_keeps_the_promotions_and_another_module_does_not(tmp_path):
    ours = fit(tmp_path, Overflowing(), batches(1), protect={"precision": "fp16"})
    ours.trainer.fit_loop.max_epochs = 2
    ours.trainer.fit(ours.module, loader(batches(1)))
    assert (ours.trainer.global_step, ours.protection.promoted, len(ours.protection.incidents)) == (2, ["net.2"], 1)
    ours.trainer.validate(Classifier(), loader(batches(1)), verbose=False)
    assert ours.protection.promoted == []


def test_a_test_that_a_callback_runs_during_fit_leaves_no_hook_behind(tmp_path):
    def test(trainer, module):
        trainer.test(module, loader(batches(1)), verbose=False)

    ours = fit(tmp_path, Classifier(), batches(2, bad=[1]), callbacks=[pl.callbacks.LambdaCallback(on_train_end=test)])
    assert ours.protection.skipped == 1 and "optimizer_step" not in vars(ours.trainer.precision_plugin)


def test_a_healthy_step_reads_the_device_once(tmp_path, simulator):
    def reads(count, **options):
        with simulator.counting() as cost:
            fit(tmp_path, Classifier(), batches(count), accelerator="cuda", logger=False, **options)
        return len(cost.reads)

    assert (reads(8) - reads(6)) - (reads(8, stock=True) - reads(6, stock=True)) == 2


def test_tiny_gradients_of_fp16_weights_survive_lightnings_clipping(tmp_path, device):
    class Faint(Classifier):
        def loss(self, logits, y):
            return super().loss(logits.float(), y) * 1e-7

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01, eps=1e-12)

    settings = {"gradient_clip_val": 1.0, "accelerator": device.type}
    exact = fit(tmp_path, Faint(noisy=False), batches(3), stock=True, **settings)
    ours = fit(tmp_path, Faint(noisy=False), batches(3), precision="16-true", **settings)
    torch.testing.assert_close(ours.module.float().state_dict(), exact.module.state_dict(), atol=3e-3, rtol=0)


def test_the_sanity_check_does_not_trip_on_an_overflow_that_the_first_step_mends(tmp_path):
    class Sampling(Overflowing):
        def loss(self, logits, y):
            return -torch.distributions.Categorical(logits=logits).log_prob(y).mean()

    ours = fit(tmp_path, Sampling(), batches(2), val=batches(1), protect={"precision": "fp16"})
    assert (ours.protection.promoted, ours.protection.skipped) == (["net.2"], 0)


@pytest.mark.slow
def test_a_compiled_module_is_mended_and_skips(tmp_path):
    class Compilable(Overflowing):
        log = torch.compiler.disable(Overflowing.log)  # The compiler fails on Lightning's own.

    module = torch.compile(Compilable(), backend="aot_eager")
    ours = fit(tmp_path, module, batches(6, bad=[4]), val=batches(1), protect={"precision": "fp16"})
    assert (ours.protection.promoted, ours.protection.skipped, ours.rows[-1]["rows"]) == (["net.2"], 1, 80)


def test_an_audit_does_not_advance_the_modules_counter(tmp_path):
    class WarmingUp(Classifier):
        calls = 0

        def loss(self, logits, y):
            self.calls += 1
            return super().loss(logits, y) * self.calls

    stock, ours = (
        fit(tmp_path, WarmingUp(), batches(1), stock=stock, precision="bf16-mixed") for stock in (True, False)
    )
    assert ours.rows[0]["loss_step"] == pytest.approx(stock.rows[0]["loss_step"], rel=0.01)
    assert ours.module.calls == 1
