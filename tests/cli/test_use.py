"""``ask``, ``evaluate`` and ``export``, beside plain transformers."""

import io
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import transformers

import fedrobust
from fedrobust import files
from fedrobust.api.stored import StoredAdapter
from fedrobust.ledger.history import History
from fedrobust.ledger.store import DATABASE
from fedrobust.lora.publishing import folder_files
from fedrobust.runtimes.node.store import MemberStore
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.training import decoding
from fedrobust.training.learner import Learner
from fedrobust.training.settings import DEFAULT_MODEL, LoraSettings, ModelSettings, TrainSettings

ROWS = demo_task()[1][:8]
RELEASED = Path(__file__).parents[1] / "ledger/released"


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
    pipeline = transformers.pipeline("text-generation", str(out))
    for _ in range(10):  # by default it would sample
        (piped,) = pipeline(chat["messages"][:3], max_new_tokens=5)
        assert piped["generated_text"][-1]["content"] == chat["answer"]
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
    assert (ran.code, "no room for an answer within the limit of 512" in ran.err) == (2, True)
    assert cli("ask", tiny, "~" * 480).code == 0


def test_ask_says_when_and_why_it_has_cut_an_answer(cli, tiny, monkeypatch):
    whole = cli("ask", tiny, ROWS[0].prompt, "--json")
    assert (whole.json["ended"], whole.err) == (True, "")
    cut = cli("ask", tiny, ROWS[0].prompt, "--max-tokens", 1, "--json")
    assert not cut.json["ended"]
    assert "cut at 1 tokens. Raise --max-tokens" in cut.err

    def endless(logits, turns):
        return [[50] * logits.shape[1] for _ in turns]

    monkeypatch.setattr(decoding, "choose_tokens", endless)
    full = cli("ask", tiny, "Hi")
    assert "filled the model's context of 512 tokens" in full.err
    assert len(full.out) > 480


def test_evaluate_says_when_the_context_cuts_an_answer(cli, tiny, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text(ROWS[0].rewritten(answer="~" * 600).to_json())
    ran = cli("evaluate", tiny, "--data", data, "--json")
    (note,) = ran.json["notes"]
    assert "does not fit the model's context of 512" in note
    assert note in ran.err


def write_adapter(tiny, folder, answer):
    """An adapter that gives ``answer`` to the first row."""
    learner = Learner(ModelSettings(name=tiny), LoraSettings(modules=["all-linear"]))
    batch = learner.windows(ROWS[0].rewritten(answer=answer))
    adapter = learner.train(learner.initial(0), [batch] * 30, TrainSettings())
    files.write_all(folder, folder_files(learner.peft_config(), adapter))


@pytest.fixture(params=["member", "peer"])
def member(request, tiny, tmp_path):
    """The folder of a member or a peer that has the shared adapter, and none of its own yet."""
    folder = tmp_path / "acme"
    if request.param == "peer":
        shutil.copytree(min((RELEASED / "peers").glob(f"**/{DATABASE}")).parent, folder / "run")
    else:
        with closing(MemberStore(folder / "run")) as store:
            store.update(finished=True)
    (folder / f"{request.param}.toml").touch()
    write_adapter(tiny, folder / "run/adapter", "shared")
    return folder


def test_a_member_s_folder_means_its_personal_adapter(cli, tiny, member, tmp_path):
    write_adapter(tiny, member / "run/personal", "mine")
    (data := tmp_path / "rows.jsonl").write_text(ROWS[0].rewritten(answer="mine").to_json())
    assert cli("export", member / "run", "--out", tmp_path / "merged").code == 0
    for folder in (member, member / "run", tmp_path / "merged"):
        assert cli("ask", folder, ROWS[0].prompt).out == "mine\n"
    assert cli("evaluate", member / "run", "--data", data, "--json").json["score"] == 1
    assert cli("ask", member / "run/adapter", ROWS[0].prompt).out == "shared\n"
    for folder in (member, member / "run"):  # what audit, rollback and distil open
        stored = StoredAdapter.at(folder)
        assert stored.folder == (member / "run" if stored.history else member / "run/adapter")


def test_a_member_with_no_personal_adapter_is_never_served_the_shared_one(cli, member, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text(ROWS[0].to_json())
    (member / "run/personal").mkdir()
    (member / "run/personal/README.md").touch()  # as after a kill while it was written
    for folder in (member, member / "run"):
        for command, *rest in [
            ["ask", "Hi"],
            ["evaluate", "--data", data],
            ["export", "--out", tmp_path / "merged"],
        ]:
            ran = cli(command, folder, *rest)
            assert (ran.code, "has no personal/ yet" in ran.err) == (2, True), ran.err
            assert f"name {member / 'run/adapter'}" in ran.err


@pytest.mark.parametrize("member", ["member"], indirect=True)
def test_a_node_s_folder_is_audited_and_distilled_once_it_has_finished(cli, member, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text("".join(f"{row.to_json()}\n" for row in ROWS))
    quick = ["--data", data, "--probe", "backdoor", "--budget", 0.01]
    assert cli("audit", member, *quick).code in (0, 3)
    assert cli("rollback", member, "--distil", data, *quick).code in (0, 3)
    assert cli("ask", member / "run/repaired/adapter", ROWS[0].prompt).out == "shared\n"
    assert "holds no ledger" in cli("rollback", member, "--to", 1).err
    shutil.rmtree(member / "run/adapter")
    assert "has not finished" in cli("audit", member).err
    shutil.rmtree(member / "run")
    assert "has no run in run/ yet" in cli("ask", member, "Hi").err


def test_a_coordinator_s_shared_adapter_is_exported_only_by_name(cli, tmp_path):
    federation = shutil.copytree(RELEASED / "deployment", tmp_path / "federation")
    for folder in (federation, federation / "run"):
        ran = cli("export", folder, "--out", tmp_path / "merged")
        assert (ran.code, f"name {federation / 'run/adapter'}" in ran.err) == (2, True), ran.err
    assert not (tmp_path / "merged").exists()
