"""A new user's usual mistakes. Each ends in one line that says what to do."""

import socket

import pytest
import torch

import lossd
from lossd.torch import FusedLinearCrossEntropyLoss, FusedLinearJSD
from tests.calls import noise
from tests.conftest import has_gpu

HIDDEN, WEIGHT, LABELS = noise(8, 16), noise(100, 16), torch.arange(92, 100)


def advice(mistake):
    with pytest.raises(lossd.Error) as caught:
        mistake()
    (line,) = str(caught.value).splitlines()
    return line


def start(**flags):
    with lossd.local_server(**flags):
        pass


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((WEIGHT.T, HIDDEN, LABELS), "so transpose it"),
        ((WEIGHT, HIDDEN @ WEIGHT.T, LABELS), "if these are logits"),
        ((HIDDEN, WEIGHT, LABELS), "changed places"),
        ((WEIGHT, HIDDEN, LABELS[1:]), "labels are not shifted"),
        ((torch.nn.Linear(16, 100), HIDDEN, LABELS), "pass its .weight"),
    ],
)
def test_wrong_tensors(client, arguments, words):
    assert words in advice(lambda: FusedLinearCrossEntropyLoss(client=client)(*arguments))


def test_a_transposed_teacher(client):
    jsd = FusedLinearJSD(client=client)
    line = advice(lambda: jsd(HIDDEN, WEIGHT, HIDDEN, WEIGHT.T, LABELS))
    assert line.startswith("teacher_hidden") and "so transpose it" in line


def test_no_server():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "start one" in advice(lossd.Client(address, connect_timeout=0).server_info)
        assert "no scheme" in advice(lambda: lossd.Client(f"http://{address}").server_info())


def test_a_port_in_use(client):
    assert "choose another" in advice(lambda: start(device="cpu", listen=client.address))


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_no_driver():
    assert "--device=cpu" in advice(lambda: start(device="cuda"))
