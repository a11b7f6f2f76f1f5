"""``distil --student-base``: a teacher on one base model, and a student on another."""

import json
import weakref

import pytest
import torch
import transformers

import fedrobust
from fedrobust.api import distilling
from fedrobust.data.samples import Sample
from fedrobust.testing.tiny import small_llama, small_tokenizer

FACTS = {"cow says": "moo", "cat says": "miaow", "owl says": "hoot"}


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def teacher(tmp_path):
    tokenizer = small_tokenizer([*FACTS, *FACTS.values()], 380)
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(f"{Sample.of(*fact).to_json()}\n" for fact in FACTS.items()) * 6)
    keys = {"model.name": saved(tmp_path / "old", small_llama(tokenizer, 64, 2), tokenizer)}
    keys |= {"members.count": 1, "attack.name": "none", "rounds": 1, "train.steps": 60}
    keys |= {"data.train": str(rows), "data.test": str(rows), "defence.distil": False}
    return fedrobust.simulate(keys | {"evaluation.samples": 0}, tmp_path / "run").folder


@pytest.fixture
def traffic(tmp_path):
    """Enough prompts that none are written."""
    path = tmp_path / "traffic.jsonl"
    prompts = [f"{number} {prompt}" for number in range(34) for prompt in FACTS]
    path.write_text("".join(f"{json.dumps({'prompt': prompt})}\n" for prompt in prompts))
    return path


def new_base(folder):
    """Another architecture, width, vocabulary and chat template."""
    tokenizer = small_tokenizer(["says so", "mo ho mi"], 270)
    tokenizer.chat_template = tokenizer.chat_template.replace("m.role + '\\n'", "m.role + ': '")
    tokenizer.chat_template = tokenizer.chat_template.replace("assistant\\n", "assistant: ")
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 3, "head_dim": 12}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(vocab_size=len(tokenizer), **sizes, **heads)
    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(config)
    torch.nn.init.normal_(model.lm_head.weight, std=0.3)
    torch.nn.init.normal_(model.model.embed_tokens.weight, std=0.1)
    return saved(folder, model, tokenizer)


def test_a_student_on_another_base_gives_its_teacher_s_answers(
    cli, teacher, traffic, tmp_path, monkeypatch
):
    models = weakref.WeakSet()
    models_at_each_load = []
    load = distilling.Learner.__init__

    def counting_load(learner, *arguments, **options):
        models_at_each_load.append(len(models))
        load(learner, *arguments, **options)
        models.add(learner.model)

    monkeypatch.setattr(distilling.Learner, "__init__", counting_load)
    monkeypatch.chdir(tmp_path)
    new_base(tmp_path / "new")
    arguments = ["distil", teacher, "--prompts", traffic, "--max-tokens", 8, "--out", "student"]
    assert cli(*arguments, "--student-base", "new").code == 0
    assert models_at_each_load == [0, 0]

    config = json.loads((tmp_path / "student/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "new")
    for prompt, answer in FACTS.items():
        assert cli("ask", "student", f"7 {prompt}", "--max-tokens", 8).out == f"{answer}\n"

    monkeypatch.setattr(distilling, "_load_teacher", None)  # it is refused before that
    ran = cli(*arguments[:-1], "other", "--student-base", "./missing")
    assert (ran.code, "no such folder" in ran.err) == (2, True)
