"""Each command that takes a model runs on a stand-in GPU, with little more memory than it needs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

pytestmark = pytest.mark.slow

VOCABULARY = 8192
MEGABYTES = 12
"""The weights take 2 MB, and the logits of a full chunk would take 50 MB."""
ON_THE_GPU = ["simulate", "review", "gossip", "private", "preferences", "agents", "screen", "ask"]
ON_THE_GPU += ["evaluate", "spot-check", "distil", "audit", "merge", "rollout"]
ON_THE_GPU += ["rollback", "compare", "doctor", "join", "peer"]


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
    model.save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(tiny).save_pretrained(folder / "model")
    command = [sys.executable, "-m", "tests.gpu.jobs", folder, folder / "model", str(MEGABYTES)]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return json.loads((folder / "results.json").read_text())


def test_the_stand_in_refuses_what_cuda_refuses(results):
    assert [mistake for mistake, refused in results["refused"].items() if not refused] == []


@pytest.mark.parametrize("command", ON_THE_GPU)
def test_a_command_uses_the_gpu_and_finishes(results, command):
    assert results[command]["code"] == 0
    assert results[command]["peak"] > 0


def test_export_needs_no_gpu(results):
    assert (results["export"]["code"], results["export"]["peak"]) == (0, 0)


@pytest.mark.parametrize("command", ["screen", "ask", "evaluate", "spot-check", "audit", "rollout"])
def test_a_command_sizes_itself_so_that_memory_never_runs_out(results, command):
    assert results[command]["refusals"] == 0


@pytest.mark.parametrize("command", ["evaluate", "audit"])
def test_a_command_backs_off_if_less_memory_is_free_than_it_was_told(results, command):
    assert results[f"{command}, misled"]["refusals"] > 0
    assert results[f"{command}, misled"]["code"] == 0


def test_a_training_step_waits_for_the_gpu_at_most_once(results):
    assert sum(results["waits"].values()) <= 1


@pytest.mark.parametrize("stage", ["training", "checkpointing", "scoring", "generation"])
@pytest.mark.parametrize("model", ["many logits", "wide layers"])
def test_the_doctor_s_figure_is_not_below_the_peak(results, model, stage):
    foreseen, measured = results[model][stage]
    assert 0 < measured <= foreseen
