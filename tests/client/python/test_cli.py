"""The command's manners, and lossd doctor."""

import dataclasses
import re
import socket
import subprocess
import sys

import pytest

import lossd
from lossd.cli import _speed, main

SMALL = ["--vocab=512", "--hidden=32", "--teacher-hidden=64", "--tokens=64"]

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "accelerate", "huggingface_hub", "jax"]))
from lossd.cli import main
main()
"""


def without_extras(*arguments):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_help_needs_no_extras():
    done = without_extras("--help")
    assert done.returncode == 0
    assert all(word in done.stdout for word in ("teacher", "put-head", "heads", "drop", "doctor"))


@pytest.mark.parametrize("arguments", [["teacher", "model"], ["put-head", "name", "model"]])
def test_a_command_that_needs_an_extra_names_it(arguments):
    done = without_extras(*arguments)
    assert done.returncode == 1
    assert re.fullmatch(r"lossd [\w-]+: .*pip install 'lossd\[teacher\]'\n", done.stderr)


@pytest.mark.parametrize(
    "arguments, words",
    [
        ([], "required: COMMAND"),
        (["teach"], "invalid choice"),
        (["teacher", "model", "--batch-tokens=0"], "not a whole number above 0"),
        (["teacher", "model", "--dtype=int8"], "invalid choice"),
        (["drop", ""], "not 1 to 256 bytes"),
        (["drop", "\udcff"], "bytes of UTF-8"),
        (["doctor", "--teacher-parameters=7"], "write 7B"),
        (["doctor", "--local-tflops=nan"], "not a number above 0"),
    ],
)
def test_a_misspelt_command_ends_in_one_line(arguments, words, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2 and words in line


def test_a_server_that_is_not_there_ends_in_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(SystemExit, match=r"\Alossd heads: no lossd server answers at .*\Z"):
            main(["heads", f"--address=127.0.0.1:{unused.getsockname()[1]}"])


def test_doctor_passes_a_sound_server_with_numpy_alone_and_leaves_nothing(client):
    done = without_extras("doctor", f"--address={client.address}", *SMALL)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("  ok\n") == 3
    assert all(words in done.stdout for words in ("GB/s", "TFLOP/s", "Local is faster", "assumes"))
    assert not [head for head in client.list_heads() if head.name.startswith("doctor")]


def test_doctor_finds_remote_faster_for_a_large_teacher_by_name(client, capsys):
    main(["doctor", f"--address={client.address}", *SMALL, "--teacher-parameters=700B"])
    assert "Remote is faster" in capsys.readouterr().out


def test_doctor_fails_a_server_whose_gradient_is_a_percent_off(client, monkeypatch, capsys):
    compute = lossd.Client.compute

    def spoilt(*arguments, **keywords):
        result = compute(*arguments, **keywords)
        return dataclasses.replace(result, grad_weight=result.grad_weight * 1.01)

    monkeypatch.setattr(lossd.Client, "compute", spoilt)
    with pytest.raises(SystemExit, match="gives wrong results in bfloat16, float16, float32"):
        main(["doctor", f"--address={client.address}", *SMALL])
    assert capsys.readouterr().out.count("WRONG") == 3


def test_the_estimate_counts_each_transfer_and_product_once():
    rates = _speed.Rates(0.5, up_bytes_per_second=2, down_bytes_per_second=4, flops_per_second=10)
    shapes = _speed.Shapes(5, 2, 100, 3, 7, trainable_head=True, teacher_parameters=None)
    remote, local = _speed.estimate(shapes, rates, local_flops_per_second=20)
    assert local == {"loss": 1600}
    assert remote == {
        "loss": 3200,
        "student's states": 45,
        "teacher's states": 70,
        "head": 450,
        "round trips": 2,
    }
    by_name = dataclasses.replace(shapes, trainable_head=False, teacher_parameters=1000)
    remote, local = _speed.estimate(by_name, rates, local_flops_per_second=20)
    assert local == {"loss": 1300, "teacher": 1000}
    assert remote == {"loss": 2600, "student's states": 45, "round trips": 2}
