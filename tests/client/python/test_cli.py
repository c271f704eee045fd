"""The command's manners, and lossd doctor."""

import dataclasses
import re
import socket
import subprocess
import sys

import pytest

import lossd
from lossd.cli import main
from lossd.cli._estimate import Rates, Route, Shapes, advice, estimate, fastest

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
        (["doctor", "--student-parameters=0.6"], "write 0.6B"),
        (["doctor", "--dtype=int8"], "invalid choice"),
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
    assert all(words in done.stdout for words in ("GB/s", "TFLOP/s in bfloat16", "assumes"))
    assert re.findall(r"^  (\w+) .*\(student ", done.stdout, re.M) == ["server", "engine"]
    assert re.fullmatch(r"Use the loss on .*client=lossd\..*\.", done.stdout.splitlines()[-1])
    assert not [head for head in client.list_heads() if head.name.startswith("doctor")]


def test_doctor_gives_its_flags_to_the_estimate(client, capsys):
    flags = ["--micro-batches=2", "--dtype=float32", "--trainable-head", "--local-tflops=1"]
    flags += ["--student-parameters=5B", "--teacher-parameters=700B"]
    main(["doctor", f"--address={client.address}", *SMALL, *flags])
    out = capsys.readouterr().out
    assert "TFLOP/s in float32" in out and re.search(r"^  server .*, head ", out, re.M)
    assert re.search(r"^  trainer .*\(student 3\.8 s, .*, teacher 179\.2 s\)$", out, re.M)


def test_doctor_fails_a_server_whose_gradient_is_a_percent_off(client, monkeypatch, capsys):
    compute = lossd.Client.compute

    def spoilt(*arguments, **keywords):
        result = compute(*arguments, **keywords)
        return dataclasses.replace(result, grad_weight=result.grad_weight * 1.01)

    monkeypatch.setattr(lossd.Client, "compute", spoilt)
    with pytest.raises(SystemExit, match="gives wrong results in bfloat16, float16, float32"):
        main(["doctor", f"--address={client.address}", *SMALL])
    assert capsys.readouterr().out.count("WRONG") == 3


TOY = Shapes(5, 2, 100, 3, 7, "float16", True, student_parameters=60, teacher_parameters=1000)
TOY_RATES = Rates(0.5, 2, 4, flops_per_second=10, chunk_rows=5)
QWEN = Shapes(8192, 8, 151_936, 1024, 4096, "bfloat16", True, 440e6, 7e9)


def steps_of(gigabits, local_tflops=400, **changes):
    rates = Rates(2e-4, gigabits * 1e9 / 8, gigabits * 1e9 / 8, 400e12, chunk_rows=1024)
    return estimate(dataclasses.replace(QWEN, **changes), rates, local_tflops * 1e12)


def test_the_estimate_counts_each_transfer_and_product_once():
    steps = estimate(TOY, TOY_RATES, local_flops_per_second=20)
    assert steps[Route.SERVER] == {
        "student": 180,
        "loss": 3200,
        "student's states": 30 + 15,
        "round trips": 2,
        "head": (300 - 30) + (150 - 60),
    }
    assert steps[Route.ENGINE] == {"student": 180, "loss": 1600, "teacher's states": 0}
    assert steps[Route.TRAINER] == {"student": 180, "loss": 1600, "teacher": 1000}

    other = dataclasses.replace(TOY, trainable_head=False, dtype="float32", teacher_parameters=None)
    assert estimate(other, TOY_RATES, local_flops_per_second=2000) == {
        Route.SERVER: {"student": 1.8, "loss": 2600, "student's states": 90, "round trips": 2},
        Route.ENGINE: {"student": 1.8, "loss": 13, "teacher's states": 70 - 14.8},
    }


def test_a_head_that_hides_behind_the_backbone_costs_nothing():
    large = dataclasses.replace(TOY, student_parameters=600)
    assert estimate(large, TOY_RATES, 20)[Route.SERVER]["head"] == 0


def test_a_call_of_several_chunks_takes_its_slowest_stage_and_a_chunk_of_the_others():
    rates = TOY_RATES._replace(chunk_rows=1)
    assert estimate(TOY, rates, 20)[Route.SERVER]["student's states"] == pytest.approx(45 / 5)
    step = estimate(TOY, rates._replace(flops_per_second=3200), 20)[Route.SERVER]
    assert step["loss"] + step["student's states"] == pytest.approx(30 + 7.5 + (10 + 7.5) / 5)


@pytest.mark.parametrize(
    "gigabits, changes, routes",
    [
        (10, {}, [Route.ENGINE]),
        (1, {"micro_batches": 1, "teacher_parameters": 70e9}, [Route.ENGINE]),
        (1, {"trainable_head": False}, [Route.SERVER]),
        (1, {"micro_batches": 256}, [Route.SERVER]),
        (100, {"local_tflops": 40}, [Route.SERVER]),
        (1, {}, [Route.TRAINER]),
        (1, {"teacher_parameters": None}, [Route.ENGINE]),
        (100, {"trainable_head": False}, [Route.ENGINE, Route.SERVER]),
    ],
    ids=[
        "the head's trip is exposed and the teacher's states are not",
        "a short step cannot pay for the head's trip",
        "a frozen head leaves only the narrower states",
        "a long step pays for the head's trip",
        "the trainer's device is slow",
        "running the teacher beats every transfer",
        "the teacher's size is unknown",
        "the link is too fast to matter",
    ],
)
def test_the_route_that_it_advises(gigabits, changes, routes):
    assert fastest(steps_of(gigabits, **changes)) == routes


def test_the_advice_names_the_argument_and_admits_a_tie():
    steps = {Route.SERVER: {"loss": 1, "head": 0.5}, Route.ENGINE: {"loss": 1}}
    assert advice(steps) == (
        "Use the loss on an Engine with the teacher by name (client=lossd.Engine()): "
        "it is 1.50 times as fast as the next best."
    )
    tie = advice(steps | {Route.SERVER: {"loss": 0.97}, Route.TRAINER: {"loss": 2}})
    assert re.fullmatch(r"Use .*lossd\.Client.* or .*by name.*: they are within 5% .*", tie)
    assert "everything" not in tie
