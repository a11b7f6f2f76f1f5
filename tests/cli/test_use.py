"""``ask``, ``evaluate`` and ``export``, beside plain transformers."""

import io
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import transformers

import fedrobust
from fedrobust.ledger.history import History
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.training.settings import DEFAULT_MODEL

ROWS = demo_task()[1][:8]


def trained(model, folder):
    keys = {"model.name": model, "rounds": 1, "members.count": 1, "lora.top_layers": 2}
    keys |= {"train.steps": 6, "data.train_rows": 16, "data.test_rows": 2, "evaluation.samples": 0}
    return fedrobust.simulate(keys | {"train.learning_rate": 0.01}, folder).folder


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return trained(DEFAULT_MODEL, tmp_path_factory.mktemp("real"))


@pytest.fixture
def run(tiny, tmp_path):
    return trained(str(shutil.copytree(tiny, tmp_path / "base")), tmp_path / "run")


def plain_answers(folder, chats, most):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    for chat in chats:
        asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**asked, max_new_tokens=most)[0, asked["input_ids"].shape[1] :]
        yield tokenizer.decode(output, skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "room"), [(DEFAULT_MODEL, 12), ("distilbert/distilgpt2", 11)])
def test_plain_transformers_gives_evaluate_s_answers_from_the_export(
    cli, real, tmp_path, model, room
):
    """``room`` is where ``evaluate`` cuts an answer to these rows that does not end."""
    run = real if model == DEFAULT_MODEL else trained(model, tmp_path / "run")
    data, answers, out = tmp_path / "test.jsonl", tmp_path / "answers.jsonl", tmp_path / "merged"
    data.write_text("".join(f"{row.to_json()}\n" for row in ROWS))
    figures = cli("evaluate", run, "--data", data, "--answers", answers, "--json").json
    said = [json.loads(line)["answer"] for line in answers.read_text().splitlines()]
    assert cli("export", run / "adapter", "--out", out).code == 0
    assert list(plain_answers(out, [row.messages[:1] for row in ROWS], room)) == said
    right = sum(answer == row.answer for answer, row in zip(said, ROWS, strict=True))
    assert (figures["metric"], figures["score"]) == ("exact_match", right / len(ROWS))
    assert figures["loss"] < History.read(run).start.metrics.loss / 2
    revision = json.loads((run / "adapter/adapter_config.json").read_text())["revision"]
    assert len(revision) == 40
    assert revision in (card := (out / "README.md").read_text())
    assert "1 rounds of 6 AdamW steps" in card


def test_a_chat_keeps_its_history_and_an_export_answers_alike(cli, run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Where is a rake?\n\nAnd a flute?\n"))
    chat = cli("ask", run, "--max-tokens", 5, "--json").json
    assert [message["role"] for message in chat["messages"]] == ["user", "assistant"] * 2
    cli("export", run, "--out", out := tmp_path / "merged")
    assert list(plain_answers(out, [chat["messages"][:3]], 5)) == [chat["answer"]]
    first = cli("ask", out, "Where is a rake?", "--max-tokens", 5).out
    assert first == f"{chat['messages'][1]['content']}\n"


def test_bad_input_is_named_and_nothing_is_lost(cli, run, tiny, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text(ROWS[0].to_json())
    shutil.move(tmp_path / "base", tmp_path / "moved")
    for arguments, complaint in [
        (["ask", tmp_path / "none", "Hi"], "neither a run nor"),
        (["ask", run, "Hi"], "moved or changed"),
        (["evaluate", run, "--data", data, "--metric", "rouge"], "rouge_l"),
        (["evaluate", run, "--data", data, "--answers", data], "overwrite"),
        (["export", run, "--out", run], "not an empty folder"),
    ]:
        ran = cli(*arguments)
        assert (ran.code, complaint in ran.err) == (2, True), ran.err
    assert cli("ask", run, "Hi", "--model", tiny).code == 0


@pytest.mark.slow
def test_a_cached_model_loads_with_the_hub_down_and_nothing_else_is_asked_for(real, monkeypatch):
    asked = []

    class Down(BaseHTTPRequestHandler):
        def handle_one_request(self):
            asked.append(self.rfile.readline().decode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Down) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
        monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
        command = [sys.executable, "-m", "fedrobust", "ask", real, ROWS[0].prompt, "--json"]
        ran = subprocess.run(command, env=os.environ | address, capture_output=True, text=True)
        hub.shutdown()
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout)["answer"]
    assert [line for line in asked if DEFAULT_MODEL not in line] == []


def test_a_prompt_that_is_too_long_is_refused_and_not_cut(cli, tiny):
    ran = cli("ask", tiny, "tea " * 600)
    assert (ran.code, "leaves room for 255" in ran.err) == (2, True)
