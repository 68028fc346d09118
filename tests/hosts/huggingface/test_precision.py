"""The Trainer's fp16 and bf16, and the promotions outside its steps."""

import copy
import io
import math

import pytest
import torch
import transformers

import safetrain

from .programs import arguments, is_finite, llama, steps, t5, texts, trainer

WO = "decoder.block.0.layer.2.DenseReluDense.wo"


def dtypes_of(module):
    seen = []
    module.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    return seen


def seq2seq(folder, model, **settings):
    args = arguments(folder, transformers.Seq2SeqTrainingArguments, predict_with_generate=True, **settings)
    args.generation_max_length = 4
    return transformers.Seq2SeqTrainer(model, args, train_dataset=texts(), eval_dataset=texts(4))


def test_stock_fp16_is_fp32_on_a_cpu(tmp_path):
    stock = trainer(tmp_path, llama(), texts(), fp16=True, max_steps=1)
    seen = dtypes_of(stock.model.lm_head)
    stock.train()
    assert set(seen) == {torch.float32}


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_the_model_runs_in_the_hosts_precision_and_the_loss_code_in_fp32(tmp_path, device, name, dtype):
    exact = trainer(tmp_path, llama(attention_dropout=0.0), texts(), device=device, max_steps=4)
    exact.train()
    ours = trainer(tmp_path, llama(attention_dropout=0.0), texts(), device=device, max_steps=4, **{name: True})
    seen, in_loss = dtypes_of(ours.model.lm_head), set()

    def loss_of(outputs, labels, num_items_in_batch):
        in_loss.add((outputs.logits @ outputs.logits.mT).dtype)
        return ours.model.loss_function(outputs.logits, labels, 32, num_items_in_batch=num_items_in_batch)

    ours.compute_loss_func = loss_of
    protection = safetrain.protect(ours)
    ours.train()
    assert seen[-1] == dtype and in_loss == {torch.float32} and protection.incidents == []
    for name in ("loss", "grad_norm"):
        assert [row[name] for row in steps(ours)] == pytest.approx([row[name] for row in steps(exact)], rel=0.03)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow
def test_an_overflow_is_mended_for_training_evaluation_and_generation(tmp_path, device, checkpointing):
    settings = {"device": device, "max_steps": 2, "learning_rate": 1e-4, "activation_checkpointing": checkpointing}
    exact = seq2seq(tmp_path, t5(overflows=True), **settings)
    exact.train()
    expected = exact.predict(texts(4))
    ours = seq2seq(tmp_path, t5(overflows=True), fp16=True, **settings)
    protection = safetrain.protect(ours)
    assert math.isfinite(ours.evaluate()["eval_loss"])
    ours.train()
    assert protection.promoted == [WO] and protection.skipped == 0
    assert [row["loss"] for row in steps(ours)] == pytest.approx([row["loss"] for row in steps(exact)], rel=0.01)

    promoted, others = dtypes_of(ours.model.get_submodule(WO)), dtypes_of(ours.model.lm_head)
    predicted = ours.predict(texts(4))
    assert predicted.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=0.01)
    assert (predicted.predictions == expected.predictions).all()
    batch = {name: value[None].to(device) for name, value in texts(1)[0].items()}
    assert ours.model(**batch).loss.isfinite()
    ours.model.generate(batch["input_ids"], max_new_tokens=2, do_sample=True)
    assert set(promoted) == {torch.float32} and set(others) == {torch.float16}


def test_the_model_can_be_copied_pickled_and_given_to_another_trainer(tmp_path):
    safetrain.protect(first := trainer(tmp_path, t5(overflows=True), texts(), fp16=True, max_steps=1))
    first.train()
    torch.save(first.model, file := io.BytesIO())
    batch = {name: value[None] for name, value in texts(1)[0].items()}
    for twin in (copy.deepcopy(first.model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        twin(**batch).loss.backward()
        assert twin.lm_head.weight.grad.isfinite().all() and first.model.lm_head.weight.grad is None
    safetrain.protect(second := trainer(tmp_path, first.model, texts(), max_steps=1))
    seen = dtypes_of(second.model.lm_head)
    second.train()
    assert set(seen) == {torch.float32}


def test_the_precision_argument_beats_an_autocast_that_accelerate_left_on_the_model(tmp_path):
    ours = trainer(tmp_path, llama(), texts(), bf16=True, max_steps=1)
    ours.evaluate()
    safetrain.protect(ours, precision="fp32")
    seen = dtypes_of(ours.model.lm_head)
    ours.train()
    assert set(seen) == {torch.float32}


def test_the_loss_code_is_promoted_if_it_is_at_fault(tmp_path):
    ours = trainer(tmp_path, llama(), texts(), fp16=True, max_steps=2)
    ours.compute_loss_func = lambda outputs, *_, **__: (outputs.logits.half() + 300).square().float().mean() / 1e5
    protection = safetrain.protect(ours)
    ours.train()
    assert protection.promoted == ["<loss function>"] and protection.skipped == 0
    assert ours.evaluate()["eval_loss"] == pytest.approx(0.9, rel=0.01)


def test_fp16_weights_get_masters_that_keep_tiny_gradients(tmp_path, device):
    def run(model, **settings):
        made = trainer(tmp_path, model, texts(), device=device, max_steps=2, optim="sgd", learning_rate=1e8, **settings)
        made.compute_loss_func = lambda outputs, *_, **__: 1e-7 * (outputs.logits.float() - 1).square().mean()
        protection = safetrain.protect(made, loss_scale=safetrain.LossScale(initial=2.0**24))
        made.train()
        return made, protection

    exact, _ = run(llama(attention_dropout=0.0), max_grad_norm=1e-9)
    ours, protection = run(llama(attention_dropout=0.0).half(), max_grad_norm=1e-9, fp16=True)
    assert protection.incidents[0].action == "master_weights" and is_finite(ours.model)
    assert steps(ours)[0]["grad_norm"] == pytest.approx(steps(exact)[0]["grad_norm"], rel=0.01)
    assert torch.allclose(ours.model.lm_head.weight.float(), exact.model.lm_head.weight, atol=1e-4)
