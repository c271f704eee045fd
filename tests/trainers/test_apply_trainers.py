"""Under a Trainer, a plain loop and Lightning, a model trains with lossd's loss as with its own."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests import bounds
from tests.trainers import applied_runs
from tests.trainers.applied_runs import (
    BF16_BOUND,
    STEPS,
    applied,
    assert_same_run,
    run,
    trained,
    trainer,
)

pytestmark = pytest.mark.both_routes


@pytest.mark.parametrize("kind", ["capped", "tied", "experts", "lora"])
def test_under_a_trainer(client, tmp_path, kind):
    options = {"gradient_checkpointing": kind == "tied"}
    assert_same_run(*(run(trainer(applied(kind, it), tmp_path, options)) for it in (client, None)))


@pytest.mark.parametrize("kind", ["tied", "lora"])
def test_under_a_trainer_in_bf16(client, tmp_path, kind):
    runs = (run(trainer(applied(kind, it), tmp_path, {"bf16": True})) for it in (client, None))
    assert_same_run(*runs, BF16_BOUND)


@pytest.mark.parametrize("kind", ["tied", "lora"])
def test_a_trainer_resumes_from_its_checkpoint(client, tmp_path, kind):
    options = {"save_strategy": "steps", "save_steps": STEPS // 2}
    trainer(applied(kind, client), tmp_path, options).train()
    shutil.rmtree(tmp_path / f"checkpoint-{STEPS}")
    resumed = run(trainer(applied(kind, client), tmp_path, options), resume_from_checkpoint=True)
    assert_same_run(resumed, run(trainer(applied(kind, None), tmp_path / "own")))


def test_a_trainer_gets_logits_only_where_it_uses_them(client, tmp_path):
    def metrics(given):
        return {"mean_logit": float(given.predictions[0, :4].mean())}

    ours, own = (
        trainer(applied("capped", it), tmp_path, compute_metrics=metrics) for it in (client, None)
    )
    assert ours.evaluate()["eval_mean_logit"] == own.evaluate()["eval_mean_logit"]
    seen, ours.compute_metrics = [], None
    ours.model.register_forward_hook(lambda _, __, output: seen.append(output.logits))
    ours.evaluate()
    assert seen == [None, None]
    assert ours.predict(ours.eval_dataset).predictions.shape[0] == 4


@pytest.mark.served
def test_under_a_trainer_the_heads_gradient_comes_once_a_step(server, client, tmp_path):
    model = applied("wide", client)
    before = server.metric("sent_bytes_total")
    trainer(model, tmp_path, {"gradient_accumulation_steps": 4}).train()
    heads = (server.metric("sent_bytes_total") - before) / model.lm_head.weight.nbytes
    # The first call only finds the Trainer, so the second step's length may be guessed wrong.
    assert STEPS + 1 <= heads < STEPS + 2.2


@pytest.mark.served
def test_an_interrupted_trainer_leaves_nothing_behind(client, tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 1:
                raise KeyboardInterrupt

    def heads_gradient(model):
        with pytest.raises(KeyboardInterrupt):
            trainer(model, tmp_path, callbacks=[Interrupt()]).train()
        model.zero_grad()
        model(**applied_runs.collate(applied_runs.samples(2))).loss.backward()
        return model.lm_head.weight.grad

    bounds.assert_within(*(heads_gradient(applied("llama", it)) for it in (client, None)), 1e-4)


@pytest.mark.served
def test_a_callback_may_call_the_model_in_the_middle_of_a_step(client, tmp_path):
    class Peek(transformers.TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            model(**applied_runs.collate(applied_runs.samples(2)))

    trainers = (
        trainer(applied("llama", it), tmp_path, callbacks=[Peek()]) for it in (client, None)
    )
    assert_same_run(*map(run, trainers))


class OnAnotherThread(torch.nn.DataParallel):
    """As it runs a model on each of several GPUs."""

    def __init__(self, module):
        """DataParallel's own would move the model to a machine's one GPU."""
        torch.nn.Module.__init__(self)
        self.module, self.device_ids = module, []

    def forward(self, **inputs):
        replica = self.module._replicate_for_data_parallel()
        with ThreadPoolExecutor(1) as pool:
            in_this_mode = torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad()
            return pool.submit(in_this_mode(replica), **inputs).result()


def test_under_data_parallel_a_trainer_trains_and_predicts(client, tmp_path):
    ours, own = (trainer(applied("llama", it), tmp_path) for it in (client, None))
    parallel = OnAnotherThread(ours.model)
    ours._wrap_model = lambda *_, **__: parallel
    assert_same_run(run(ours), run(own))
    logits = (torch.tensor(it.predict(it.eval_dataset).predictions) for it in (ours, own))
    bounds.assert_within(*logits, 1e-4)


def batches():
    return torch.utils.data.DataLoader(applied_runs.samples(), 2, collate_fn=applied_runs.collate)


def loop(model, bf16, checkpoint=None):
    """With a checkpoint, it is stopped half way and goes on with that model."""
    start, logs = trained(model), []
    for number, batch in zip(range(2 * STEPS), batches(), strict=False):
        if checkpoint is not None and number == STEPS:
            checkpoint.load_state_dict(model.state_dict())
            model = checkpoint
        with torch.autocast("cpu", enabled=bf16):
            loss = model(**batch).loss
        (loss / 2).backward()
        if number % 2:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            torch.optim.SGD(model.parameters(), 0.5).step()
            model.zero_grad()
            with torch.inference_mode():
                logs += [loss.item(), norm.item(), model(**batch).loss.item()]
    return {"logs": logs, "moved": {n: w - start[n] for n, w in trained(model).items()}}


@pytest.mark.parametrize("bf16", [False, True], ids=["float32", "bf16"])
def test_in_a_plain_loop(client, bf16):
    ours = loop(applied("tied", client), bf16, applied("tied", client))
    assert_same_run(ours, loop(applied("tied", None), bf16), BF16_BOUND if bf16 else 1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_under_lightning(client, tmp_path, precision):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, model, logs):
            super().__init__()
            self.model, self.logs = model, logs

        def training_step(self, batch):
            loss = self.model(**batch).loss
            self.logs.append(loss.item())
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5, momentum=0.5)

    def fit(client, logs, epochs, checkpoint=None):
        module = Module(applied("tied", client), logs)
        options = dict(accumulate_grad_batches=2, gradient_clip_val=0.1, precision=precision)
        options |= dict(limit_train_batches=STEPS, limit_val_batches=1, num_sanity_val_steps=0)
        options |= dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        fitter = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **options)
        fitter.fit(module, batches(), batches(), ckpt_path=checkpoint)
        fitter.save_checkpoint(tmp_path / "last.ckpt")
        start = trained(applied("tied", None))
        return {"logs": logs, "moved": {n: w - start[n] for n, w in trained(module.model).items()}}

    ours = fit(client, fit(client, [], 1)["logs"], 2, tmp_path / "last.ckpt")
    assert_same_run(ours, fit(None, [], 2), 1e-4 if precision == "32-true" else BF16_BOUND)
