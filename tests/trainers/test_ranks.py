"""Two ranks under DDP, FSDP or DeepSpeed train as one process does on both their batches."""

import pytest

from tests import bounds
from tests.manual import ROOT
from tests.trainers import loop, rank
from tests.trainers.launcher import run_ranks


@pytest.fixture(scope="module")
def of_ranks(backend, server, teachers, tmp_path_factory):
    """of_ranks(case) is each rank's result."""
    folder = tmp_path_factory.mktemp("ranks")
    results = run_ranks("rank", folder, server.metrics_url(), server.address, backend["device"])

    def of_ranks(case):
        found = [each[str(case)] for each in results if str(case) in each]
        assert len(found) == 2, (folder / "log").read_text()[-3000:]
        return found

    return of_ranks


@pytest.mark.parametrize("case", rank.CASES, ids=str)
def test_losses_norms_and_weights_match(of_ranks, case):
    expected = loop.train(case, ranks=(0, 1))
    for result in of_ranks(case):
        loop.assert_same_run(result, expected, case)
    assert len({result["server"] for result in of_ranks(case)}) == case.servers


@pytest.mark.parametrize("case", rank.SHARING_A_RESTART, ids=str)
def test_they_match_though_the_server_that_they_share_restarts(of_ranks, case):
    expected = loop.train(case, ranks=(0, 1))
    for result in of_ranks(case):
        loop.assert_same_run(result, expected, case)


@pytest.mark.parametrize("case", rank.IN_PROCESS, ids=str)
def test_they_match_in_process_too(of_ranks, case):
    expected = loop.train(case, ranks=(0, 1))
    for result in of_ranks(f"{case} in process"):
        loop.assert_same_run(result, expected, case)


@pytest.mark.parametrize("case", rank.LARGE, ids=str)
def test_ranks_share_one_upload_and_one_download_a_step_and_leave_one_version(of_ranks, case):
    result = of_ranks(case)[0]
    heads = result["traffic"] / (case.vocab * (loop.WIDTH + 1) * 4)
    # The last step's weights go up too, for a forward pass that never comes.
    assert heads.tolist() == pytest.approx([loop.STEPS + 1, loop.STEPS], abs=0.1)
    assert result["versions"] == 1


@pytest.mark.parametrize("wrap", ["ddp", "fsdp2"])
@pytest.mark.parametrize("name", rank.TRL_STUDENTS)
def test_a_trl_trainer_matches_stock_trl_under_ddp(of_ranks, name, wrap):
    pytest.importorskip("trl")
    from tests.trainers import trl_runs

    for actual, expected in zip(of_ranks(f"{name}-{wrap}"), of_ranks(f"{name}-stock"), strict=True):
        assert actual["sharded"] == (wrap == "fsdp2")
        trl_runs.assert_same_run(actual, expected)


def test_under_deepspeed_and_fsdp1_the_head_trains_or_is_refused(server, tmp_path):
    if not (deepspeed := ROOT / ".tools/deepspeed").is_dir():
        pytest.skip("needs the DeepSpeed that ./run test installs")
    variables = {"PYTHONPATH": str(deepspeed), "DS_ACCELERATOR": "cpu"}
    results = run_ranks("wrapped_rank", tmp_path, server.address, **variables)
    assert [len(each) for each in results] == [10, 10], (tmp_path / "log").read_text()[-3000:]
    expected = loop.train(loop.Case(), ranks=(0, 1))["losses"]
    for number, result in enumerate(results):
        for (name, route), losses in result.items():
            if name == "fsdp1-head":
                assert "has no memory" in losses
            else:
                bounds.assert_within(losses, expected[number], 1e-5, f"{name} on the {route}")
