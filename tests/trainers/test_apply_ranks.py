"""Two ranks of a Trainer agree with one that has both their batches, and the model's own loss."""

import functools

import pytest

pytest.importorskip("trl")

from tests.manual import ROOT
from tests.trainers import applied_rank, applied_runs, models
from tests.trainers.launcher import run_ranks


@pytest.fixture(scope="module")
def of_ranks(server, teachers, tmp_path_factory):
    """of_ranks(*case) is each rank's result."""
    if not (deepspeed := ROOT / ".tools/deepspeed").is_dir():
        pytest.skip("needs the DeepSpeed that ./run test installs")
    folder = tmp_path_factory.mktemp("applied")
    variables = {"PYTHONPATH": str(deepspeed), "DS_ACCELERATOR": "cpu"}
    results = run_ranks("applied_rank", folder, server.address, **variables)

    def of_ranks(*case):
        found = [each[case] for each in results if case in each]
        assert len(found) == 2, (folder / "log").read_text()[-6000:]
        return found

    return of_ranks


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @functools.cache
    def alone(kind):
        model = applied_runs.student("capped" if kind == "taught" else kind)
        if kind == "taught":
            applied_runs.with_plain_kl(model, models.build("capped"))
        options = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
        folder = tmp_path_factory.mktemp("alone")
        return applied_runs.run(applied_runs.trainer(model, folder, options))

    return alone


@pytest.mark.parametrize("route", applied_rank.ROUTES)
@pytest.mark.parametrize("kind", applied_rank.KINDS)
@pytest.mark.parametrize("wrapper", applied_rank.WRAPPERS)
def test_losses_norms_and_weights_match(of_ranks, alone, wrapper, kind, route):
    for result in of_ranks(wrapper, kind, route):
        applied_runs.assert_same_run(result, alone(kind))


@pytest.mark.parametrize("route", applied_rank.ROUTES)
@pytest.mark.parametrize("case", applied_rank.IN_BF16, ids="-".join)
def test_in_mixed_precision_they_match_the_models_own_loss_there(of_ranks, case, route):
    for runs in zip(*(of_ranks(*case, it, "bf16") for it in (route, "own loss")), strict=True):
        applied_runs.assert_same_run(*runs, applied_runs.BF16_BOUND)


@pytest.mark.parametrize(
    ("wrapper", "name"), [it for it in applied_rank.TRL_CASES if it[0] != "ddp"]
)
def test_a_trl_trainer_learns_what_it_does_under_ddp(of_ranks, wrapper, name):
    for actual, expected in zip(of_ranks(wrapper, name), of_ranks("ddp", name), strict=True):
        applied_runs.assert_same_run(actual, expected)
