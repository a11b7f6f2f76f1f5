"""Run folders as commit 0fe22a7 wrote them, in ``released/``."""

import json
import shutil
from pathlib import Path

import pytest

KEYS = {
    "model.name": "distilbert/distilgpt2",
    "lora.rank": 1,
    "lora.top_layers": 1,
    "lora.modules": ["attn.c_proj"],
    "rounds": 2,
    "members.count": 4,
    "attack.name": "none",
    "data.train_rows": 16,
    "data.test_rows": 4,
    "evaluation.samples": 0,
}
"""What both were run with. The rule, the steps and the learning rate were left out."""


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(Path(__file__).parent / "released", tmp_path / "released")


def test_a_finished_run_verifies_and_keeps_its_summary(cli, released):
    stored = json.loads((released / "finished/summary.json").read_text())
    assert cli("verify", released / "finished", "--replay").code == 0
    summary = cli("simulate", "--out", released / "finished", "--json", keys=KEYS).json
    assert {key: summary[key] for key in stored} == stored


def test_an_unfinished_run_resumes_with_the_defaults_that_it_had(cli, released):
    summary = cli("simulate", "--out", released / "unfinished", "--json", keys=KEYS).json
    assert (summary["rules"], summary["server_step"]) == (["caf"], 1)
    unbroken = json.loads((released / "finished/summary.json").read_text())
    assert summary["final"]["loss"] == pytest.approx(unbroken["final"]["loss"], rel=0.01)
    assert cli("verify", released / "unfinished", "--replay").code == 0
