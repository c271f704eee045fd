"""The server's own handling of ignored rows and bad labels, which our client normally spares it."""

import pytest
import torch

import lossd
from tests import calls
from tests.calls import IGNORED, OBJECTIVES, check, label, noise, random_call
from tests.stock_client import EveryRow

pytestmark = pytest.mark.both_routes


def every_row(client):
    return EveryRow(client) if isinstance(client, lossd.Client) else client


@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(OBJECTIVES), ids=label)
def test_nan_in_them_touches_nothing(client, cramped_client, row_by_row_client, objective, dtype):
    call = random_call(objective, dtype, shape=(4, 16), vocab=601, ignored=0.4)
    call["labels"][0, 0] = call["labels"][-1, -1] = IGNORED
    if not objective.on_sequences:
        call["row_weights"] = noise(4, 16)
    ignored = call["labels"] == IGNORED
    for name in call.keys() & {"hidden", "teacher_hidden", "old_log_probs", "row_weights"}:
        call[name][ignored] = torch.nan
    for each in map(every_row, (client, cramped_client, row_by_row_client)):
        assert not check(each, objective, call).grad_input[ignored].any()


@pytest.mark.parametrize("objective", OBJECTIVES, ids=label)
def test_all_of_them_ignored(client, objective):
    call = random_call(objective)
    call["labels"][:] = IGNORED
    assert check(every_row(client), objective, call).live_rows == 0


def test_nll_labels_of_rejected_sequences_are_unused(client):
    call = random_call(lossd.ORPO())
    call["nll_labels"] = call["labels"].clamp(min=0)
    call["hidden"][2:][call["labels"][2:] == IGNORED] = torch.nan
    check(every_row(client), lossd.ORPO(), call)


@pytest.mark.parametrize("bad", [131, -1, 2**32 + 5])
@pytest.mark.parametrize("objective", [lossd.JSD(), lossd.CrossEntropy(), lossd.DPO()], ids=label)
def test_a_label_out_of_range_names_its_row(client, objective, bad):
    call = random_call(objective)
    labels = call["labels"].clone()
    labels[2, 3] = bad
    with pytest.raises(lossd.InvalidArgument, match=rf"{bad} in row 17\b.*131"):
        calls.run(every_row(client), objective, call | {"labels": labels})
    check(every_row(client), objective, call)
