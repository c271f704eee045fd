"""lossd.trl's trainers log and learn what TRL's do."""

import runpy

import pytest

pytest.importorskip("trl")

import torch
import transformers
import trl

import lossd
import lossd.trl
from tests import bounds
from tests.e2e.harness import eventually
from tests.trainers import meters, models, trl_runs
from tests.trainers.trl_runs import STEPS

RUNS = {
    "distillation": dict(by_name=True),
    "distillation-reverse-tied": dict(by_name=True, student="tied", options={"beta": 1.0}),
    "distillation-lora": dict(by_name=True, student="capped", teacher="scaled", lora=True),
    "distillation-two-teachers": dict(by_name=True, teacher={"a": "capped", "b": "scaled"}),
    "dpo": dict(student="capped", teacher="scaled"),
    "dpo-by-name": dict(by_name=True, options={"gradient_checkpointing": True}),
    "dpo-precomputed": dict(by_name=True, options={"precompute_ref_log_probs": True}),
    "dpo-lora": dict(teacher=None, lora=True),
    "dpo-experts": dict(student="experts"),
    "dpo-weighted-mixture": dict(
        student="tied",
        options={"loss_type": ["ipo", "sft"], "use_weighting": True, "ld_alpha": 0.5},
    ),
    "kto": dict(student="capped", teacher="scaled"),
    "kto-by-name": dict(by_name=True, student="tied"),
    "grpo": dict(student="capped", teacher="scaled", options={"num_iterations": 2}),
    "grpo-by-name": dict(by_name=True),
    "grpo-float32-head": dict(teacher=None, options={"beta": 0.0, "cast_lm_head_to_fp32": True}),
    "grpo-entropy-bonus": dict(
        teacher=None, options={"beta": 0.0, "entropy_coef": 0.5, "loss_type": "dr_grpo"}
    ),
}


@pytest.mark.parametrize("run", RUNS)
def test_logs_and_weights_match_stock_trl(server, client, teachers, tmp_path, run):
    before = server.metric("sent_bytes_total")
    trl_runs.assert_same_run(*trl_runs.both(run.split("-")[0], tmp_path, client, **RUNS[run]))
    assert server.metric("sent_bytes_total") > before


@pytest.mark.parametrize("run", ["dpo", "dpo-weighted-mixture", "kto", "grpo-entropy-bonus"])
def test_they_match_on_an_engine_too(tmp_path, run):
    trl_runs.assert_same_run(
        *trl_runs.both(run.split("-")[0], tmp_path, lossd.Engine(), **RUNS[run])
    )


@pytest.mark.parametrize(
    "run", ["distillation-two-teachers", "dpo-by-name", "kto-by-name", "grpo-by-name"]
)
def test_and_with_teachers_by_name_no_head_goes_up(
    server, client, teachers, tmp_path, monkeypatch, run
):
    monkeypatch.setenv("LOSSD_ADDRESS", server.address)
    client.versions.settle()
    before = client.list_heads()
    trl_runs.assert_same_run(
        *trl_runs.both(run.split("-")[0], tmp_path, lossd.Engine(), **RUNS[run])
    )
    assert client.list_heads() == before


@pytest.mark.parametrize("name", ["distillation", "dpo"])
def test_under_bf16_autocast_a_step_matches_to_bf16s_precision(client, teachers, tmp_path, name):
    """One step, since rounding could change which tokens are sampled after it."""
    options = {"bf16": True, "max_steps": 1}
    ours, theirs = trl_runs.both(name, tmp_path, client, by_name=True, options=options)
    assert ours["logs"][0]["grad_norm"] == pytest.approx(theirs["logs"][0]["grad_norm"], 0.05)
    for weight, moved in theirs["moved"].items():
        assert (ours["moved"][weight] - moved).norm() < 0.05 * moved.norm(), weight


@pytest.mark.usefixtures("fp8")
@pytest.mark.parametrize("name", trl_runs.CLASSES)
def test_fast_precision_changes_the_gradient_only_a_little(client, teachers, tmp_path, name):
    """The teacher's hidden size, 24, would be refused in a head that is trained."""
    run = dict(student="llama", teacher="scaled", by_name=name == "distillation")
    exact, fast = (
        trl_runs.train(client, name, tmp_path, options={"max_steps": 1}, precision=each, **run)
        for each in (None, "fast")
    )
    assert fast["logs"][0]["loss"] == exact["logs"][0]["loss"]
    moved, expected = (each["moved"]["lm_head.weight"] for each in (fast, exact))
    assert not moved.equal(expected)
    bounds.assert_within(moved, expected, bounds.FLAT_BOUND)


@pytest.mark.parametrize("name", trl_runs.CLASSES)
def test_no_model_is_loaded_and_the_heads_gradient_comes_once_a_step(
    server, client, teachers, tmp_path, monkeypatch, name
):
    model = models.build("wide" if name == "dpo" else "llama")
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    reads, read = [], lossd.Accumulator.peek
    monkeypatch.setattr(
        lossd.Accumulator, "peek", lambda *a, **k: (reads.append(k["expected"]), read(*a, **k))[1]
    )
    argument = {"teacher_model" if name == "distillation" else "ref_model": "capped"}
    trainer = trl_runs.build(lossd.trl, name, tmp_path, model, client=client, **argument)
    before = server.metric("sent_bytes_total")
    trainer.train()
    assert reads == [2]  # The later steps' have come ahead.
    if name == "dpo":
        heads = (server.metric("sent_bytes_total") - before) / model.lm_head.weight.nbytes
        assert heads == pytest.approx(STEPS, abs=0.1)


@pytest.mark.parametrize("name", ["distillation", "dpo", "kto"])
def test_the_teacher_runs_during_the_students_forward_pass(
    server, client, teachers, tmp_path, name
):
    def asked():
        return sum(server.metric(f"teacher_cache_{kind}_total") for kind in ("hits", "misses"))

    def in_forward(*_):
        if torch.is_grad_enabled() or name != "distillation":  # Not while it generates.
            eventually(lambda: asked() > before, "the teacher is asked before any loss is")
            raise InterruptedError

    model, teacher = models.build("llama"), client.teacher("capped", models.tokenizer())
    argument = {"teacher_model" if name == "distillation" else "ref_model": teacher}
    trainer = trl_runs.build(lossd.trl, name, tmp_path, model, **argument)
    model.model.register_forward_hook(in_forward)
    before = asked()
    with pytest.raises(InterruptedError):
        trainer.train()


def test_a_restart_costs_no_step_and_a_lost_step_stops_the_trainer(backend, tmp_path):
    class Restart(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 1:
                server.restart()

    def train(callbacks, **options):
        with lossd.Client(server.address, **options) as client:
            return trl_runs.train(client, "dpo", tmp_path, callbacks=callbacks)

    with meters.Server(tmp_path / "log", **backend) as server:
        trl_runs.assert_same_run(train([Restart()]), train([]), bound=1e-6)
        with pytest.raises(lossd.StepLost):
            train([Restart()], replay=0)


def test_a_padded_vocabulary_is_refused_unless_it_is_cut(client, teachers, tmp_path):
    def train(**keywords):
        model = models.build("llama")
        keywords |= dict(teacher_model="padded", client=client)
        return trl_runs.build(lossd.trl, "distillation", tmp_path, model, **keywords).train()

    with pytest.raises(lossd.InvalidArgument, match="cut_vocab"):
        train()
    assert 0 < train(cut_vocab=True).training_loss < 1


OTHER_TOKENIZER = {"processing_class": models.tokenizer(models.WORDS[::-1])}


@pytest.mark.parametrize(
    ("name", "keywords", "options", "message"),
    [
        ("distillation", {"teacher_model": torch.nn.Identity()}, {}, "lossd teacher"),
        ("distillation", {"teacher_model": "absent"}, {}, 'no teacher "absent"'),
        ("distillation", {"teacher_model": "capped"} | OTHER_TOKENIZER, {}, "tokenizer"),
        ("distillation", {"teacher_model": "capped"}, {"teacher_model_revision": "x"}, "revision"),
        ("dpo", {"ref_model": "capped"} | OTHER_TOKENIZER, {}, "tokenizer"),
        ("dpo", {"ref_model": "capped"}, {"sync_ref_model": True}, "sync_ref_model"),
        ("grpo", {"ref_model": "capped"}, {"beta": 0.0}, "beta is 0"),
        ("grpo", {"ref_model": "capped"}, {"sync_ref_model": True}, "sync_ref_model"),
        ("grpo", {"ref_model": torch.nn.Identity()}, {}, "teacher's name"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(
    client, teachers, tmp_path, name, keywords, options, message
):
    model = models.build("llama")
    with pytest.raises(lossd.Error, match=message):
        trl_runs.build(lossd.trl, name, tmp_path, model, options=options, client=client, **keywords)


def test_images_and_candidate_sets_are_refused_by_name(client, teachers, tmp_path):
    model, (ids, mask, _) = models.build("llama"), models.padded_batch()
    trainer = trl_runs.build(lossd.trl, "grpo", tmp_path, model, client=client, ref_model="capped")
    score = trainer._get_per_token_logps_and_entropies
    with pytest.raises(lossd.InvalidArgument, match="support_ids"):
        score(model, ids, mask, 2, sampling_mask=ids[:, -2:, None])
    with pytest.raises(lossd.InvalidArgument, match="pixel_values"):
        trainer.ref_model(ids, mask, ids, pixel_values=torch.ones(4, 3))
    given = dict(client=client, teacher_model="capped")
    trainer = trl_runs.build(lossd.trl, "distillation", tmp_path, model, **given)
    batch = trainer._generate_and_score_completions([{"prompt": "w1 w2"}] * 2)
    for key in ("images", "num_images"):
        with pytest.raises(lossd.InvalidArgument, match="images"):
            trainer.compute_loss(trainer.model, batch | {key: [1, 1]})


def test_trls_own_trainer_is_untouched_in_the_middle_of_lossds_loss(tmp_path, monkeypatch):
    calls, run = [], lossd.torch.functional._run
    monkeypatch.setattr(
        lossd.torch.functional, "_run", lambda *a, **k: calls.append(1) or run(*a, **k)
    )
    ours, theirs = (
        trl_runs.build(
            library, "dpo", tmp_path, models.build("llama"), ref_model=models.build("llama")
        )
        for library in (lossd.trl, trl)
    )
    batch = next(iter(ours.get_train_dataloader()))

    def meanwhile(*_):
        theirs.compute_loss(theirs.model, batch)
        assert not calls

    ours.model.model.register_forward_hook(meanwhile)
    ours.compute_loss(ours.model, batch)
    assert len(calls) == 2


def test_an_untested_trl_is_refused(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.200.0")
    with pytest.raises(ImportError, match=r"works with TRL 1\.20 and 1\.21, but this is 1\.200\.0"):
        runpy.run_path(lossd.trl._versions.__file__)


def test_cispo_is_capped_at_five_unless_a_cap_is_given(tmp_path):
    def train(client, **options):
        options |= {"loss_type": "cispo", "beta": 0.0}
        return trl_runs.train(client, "grpo", tmp_path, teacher=None, options=options)

    trl_runs.assert_same_run(train(lossd.Engine()), train(None, epsilon_high=5.0))
