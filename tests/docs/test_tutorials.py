"""Each tutorial's commands, run by bash as they are written, with a tiny model for the default."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from fedrobust.training.settings import DEFAULT_MODEL

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"
DESKS = ["acme", "bolt", "cask", "dune"]


@pytest.fixture
def follow(tmp_path, tiny):
    """Follow a tutorial in ``tmp_path``, and return all that its commands print."""
    cached = tmp_path / "hub-cache" / f"models--{DEFAULT_MODEL.replace('/', '--')}"
    commit = "1" * 40
    shutil.copytree(tiny, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    (tmp_path / "docs").symlink_to(DOCS)
    environment = os.environ | {
        "HF_HUB_CACHE": str(cached.parent),
        "HF_HUB_OFFLINE": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }

    def run(name, answers=""):
        page = (DOCS / "tutorials" / f"{name}.md").read_text().replace(":8443", f":{free_port()}")
        for file, text in re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", page, re.DOTALL):
            (tmp_path / file).write_text(text)
        commands = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
        script = "".join(block for block in commands if "pip install" not in block)
        with subprocess.Popen(
            ["bash", "-e", "-c", script],
            cwd=tmp_path,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as shell:
            try:
                output, _ = shell.communicate(answers, timeout=600)
            finally:
                with suppress(ProcessLookupError):  # a failure leaves background jobs
                    os.killpg(shell.pid, signal.SIGTERM)
        assert shell.returncode == 0, output
        return output

    return run


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_deploy(follow, tmp_path):
    output = follow("deploy", answers="y\ny\n")
    for shown in ("it can be used, by acme", "Version 1 of the roster:", "Intact: 13 records"):
        assert shown in output
    for desk in DESKS:
        assert (tmp_path / desk / "run/personal/adapter_model.safetensors").exists()


def test_consortium(follow, tmp_path):
    output = follow("consortium")
    assert "11 rounds of 3 steps of 8 rows" in output, "The next tutorial copies this plan."
    assert re.search("Organisation +Metric +Base +Alone +Shared +Personal +Gain +Kept", output)
    summary = json.loads((tmp_path / "runs/desks/summary.json").read_text())
    assert list(summary["organisations"]) == DESKS
    assert (tmp_path / "acme-model/model.safetensors").exists()


def test_write_a_rule(follow):
    output = follow("write-a-rule")
    assert "Weights: [0.25, 0.25, 0.25, 0.25, 0.0]" in output
    worst = dict(re.findall(r"^(\S*agreeable|mean) +([\d.]+) ", output, re.MULTILINE))
    assert float(worst["arc+mylab:agreeable"]) > 0.9
    assert float(worst["mylab:agreeable"]) < 0.3
    assert "It passes." in output
