"""A new user's first page runs as it is written, with small models under the names that it uses."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys

from lossd.client import DEFAULT_ADDRESS
from tests.manual import blocks_of
from tests.trainers import models

WORDS = ["The", "sky", "is", "blue", "because", "air", *models.WORDS[6:]]


@contextlib.contextmanager
def started(command, says, **options):
    """Gives what the command says when it is ready, and presses Ctrl-C afterwards."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-m", *command], **output, **options) as process:
        try:
            yield next(found for line in process.stdout if (found := re.search(says, line)))
        finally:
            process.send_signal(signal.SIGINT)


def test_it_fine_tunes_and_then_distils(tmp_path):
    for seed, name in enumerate(["distilbert/distilgpt2", "openai-community/gpt2"]):
        models.build("absolute", seed).save_pretrained(tmp_path / name)
        models.tokenizer(WORDS).save_pretrained(tmp_path / name)
    (tmp_path / "train.py").write_text(*blocks_of("docs/start.md"))
    _, serve, teach, distil = map(shlex.split, blocks_of("docs/start.md", "sh"))
    assert distil[:2] == [f"LOSSD_ADDRESS={DEFAULT_ADDRESS}", "python"]
    variables = {name: value for name, value in os.environ.items() if name != "LOSSD_ADDRESS"}
    options = {"cwd": tmp_path, "env": variables}

    def losses(*arguments):
        printed = subprocess.check_output([sys.executable, *arguments], text=True, **options)
        return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]

    cross_entropy = losses("train.py")
    # The page's ports may be in use.
    elsewhere = ["--listen=127.0.0.1:0", "--metrics_listen=", "--workspace=64MiB"]
    with started([*serve, *elsewhere], r"listening on (\S+)", **options) as server:
        variables["LOSSD_ADDRESS"] = server[1]
        with started(teach, "serving", **options):
            kl = losses(*distil[2:])
    for each in (cross_entropy, kl):
        assert len(each) == 5 and 0 < each[-1] < each[0]
    assert kl != cross_entropy
