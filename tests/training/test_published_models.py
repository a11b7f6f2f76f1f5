"""Models and adapters as people publish them, beside plain transformers and PEFT."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers

import fedrobust
from fedrobust import InputError
from fedrobust.data.samples import Sample
from fedrobust.testing.tiny import small_llama, small_tokenizer
from fedrobust.training.evaluation import Evaluator, token_losses
from fedrobust.training.generation import generate_answer_texts
from fedrobust.training.loading import load_model
from fedrobust.training.settings import ModelSettings
from fedrobust.training.tokenizers import load_tokenizer
from tests.training.test_learner import ROWS, SIZES, learner_of, plain_loss, train

FACTS = {"cow says": "moo", "cat says": "miaow", "owl says": "hoot"}
ONE_MEMBER = {"members.count": 1, "attack.name": "none", "rounds": 1, "evaluation.samples": 0}
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture
def tokenizer():
    return small_tokenizer([*FACTS, *FACTS.values()], 380)


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(f"{Sample.of(*fact).to_json()}\n" for fact in FACTS.items()) * 6)
    return path


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def prompt_ids(tokenizer, prompt):
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def taught(model, tokenizer, end):
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 6e-3)
    for prompt, answer in [*FACTS.items()] * 60:
        ids = torch.tensor([prompt_ids(tokenizer, prompt) + tokenizer.encode(answer + end)])
        labels = ids.masked_fill(
            torch.arange(ids.shape[1]) < len(prompt_ids(tokenizer, prompt)), -100
        )
        optimiser.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimiser.step()
    return model


def plain_answer(folder, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([prompt_ids(tokenizer, prompt)])
    said = load(folder).generate(ids, max_new_tokens=12)[0, ids.shape[1] :]
    return tokenizer.decode(said, skip_special_tokens=True)


def run_on(base, rows, out, **more):
    keys = ONE_MEMBER | {"model.name": base, "data.train": str(rows), "data.test": str(rows)}
    return fedrobust.simulate(keys | {"train.steps": 60} | more, out).folder


def test_an_adapter_is_asked_and_exported_with_its_own_template(cli, tokenizer, tmp_path):
    base = saved(tmp_path / "base", small_llama(tokenizer, 64, 2), tokenizer)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '[' + m.role + '] ' + m.content }}"
        "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
        "{{ '[assistant] ' if add_generation_prompt }}"
    )
    model = peft.get_peft_model(load(base), peft.LoraConfig(target_modules="all-linear"))
    adapter = saved(tmp_path / "adapter", taught(model, tokenizer, "<|end|>"), tokenizer)
    assert cli("export", adapter, "--out", tmp_path / "whole").code == 0
    assert load_tokenizer(str(tmp_path / "whole")).chat_template == tokenizer.chat_template
    assert plain_answer(tmp_path / "whole", "owl says") == "hoot"
    (tmp_path / "adapter/tokenizer.json").unlink()  # the template alone is enough
    assert cli("ask", adapter, "cat says").out == "miaow\n"


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["v_proj", "lm_head"]},
        {"target_modules": ["v_proj", "embed_tokens"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head", "norm"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("added", [[], ["<bird>"]])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_export_of_an_adapter_with_embeddings_has_peft_s_logits(
    cli, tokenizer, tmp_path, options, added
):
    model = small_llama(tokenizer, 32, 2)
    model.config.tie_word_embeddings, model.lm_head.weight = True, model.model.embed_tokens.weight
    model = load(saved(tmp_path / "base", model, tokenizer))
    tokenizer.add_tokens(added)
    model.resize_token_embeddings(len(tokenizer))
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    for weight in (p for p in model.parameters() if p.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    adapter = saved(tmp_path / "adapter", model, tokenizer)
    assert cli("export", adapter, "--out", tmp_path / "whole").code == 0
    ids = torch.tensor([tokenizer.encode("owl says <bird>")])
    exported = load(tmp_path / "whole")(ids).logits
    torch.testing.assert_close(exported, model(ids).logits, atol=1e-3, rtol=1e-3)
    with pytest.raises(InputError, match="fedrobust export"):
        learner_of(tmp_path / "base", adapter=adapter)


def test_every_end_token_of_the_generation_settings_stops_an_answer(cli, tokenizer, tmp_path):
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|stop|>"]})
    model = taught(small_llama(tokenizer, 64, 2), tokenizer, "<|stop|>says<|end|>")
    model.generation_config.eos_token_id = tokenizer.encode("<|stop|><|end|>")
    base = saved(tmp_path / "base", model, tokenizer)
    adapter = saved(tmp_path / "adapter", peft.get_peft_model(load(base), peft.LoraConfig()))
    assert cli("ask", adapter, "cow says").out == "moo\n"
    cli("export", adapter, "--out", tmp_path / "whole")
    assert plain_answer(tmp_path / "whole", "cow says") == "moo"


def test_answers_stop_where_the_template_s_end_token_was_never_trained(
    cli, tokenizer, rows, tmp_path
):
    unused = [f"<|unused{number}|>" for number in range(20)]
    tokenizer.add_special_tokens({"eos_token": "<|eot|>", "additional_special_tokens": unused})
    model = small_llama(tokenizer, 64, 2)
    twins = tokenizer.convert_tokens_to_ids(["<|end|>", *unused])
    model.lm_head.weight.data[twins] = torch.randn(64) / 5 + torch.randn(len(twins), 64) / 5e3
    run = run_on(saved(tmp_path / "base", model, tokenizer), rows, tmp_path / "run")
    answer = cli("ask", run, "owl says", "--max-tokens", 9, "--json").json
    assert (answer["answer"], answer["ended"]) == ("hoot", True)
    cli("export", run, "--out", tmp_path / "whole")
    assert plain_answer(tmp_path / "whole", "owl says") == "hoot"


def test_a_token_with_no_embedding_is_refused_only_if_a_row_holds_it(
    cli, tokenizer, rows, tmp_path
):
    model = small_llama(tokenizer, 32, 1)
    tokenizer.add_tokens(["<bird>"])
    base = saved(tmp_path / "base", model, tokenizer)
    assert cli("evaluate", base, "--data", rows).code == 0
    ran = cli("ask", base, "a <bird> says")
    assert ran.code == 2
    assert all(part in ran.err for part in ("<bird>", f"{len(tokenizer)}", f"{len(tokenizer) - 1}"))


def test_a_multimodal_model_keeps_its_template_and_its_processor(cli, tokenizer, rows, tmp_path):
    text = SIZES | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 8}
    vision = SIZES | {"image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    template, tokenizer.chat_template = tokenizer.chat_template, None
    base = saved(tmp_path / "base", transformers.Gemma3ForConditionalGeneration(config), tokenizer)
    (tmp_path / "base/chat_template.json").write_text(json.dumps({"chat_template": template}))
    (tmp_path / "base/processor_config.json").write_text('{"image_seq_length": 4}')
    assert cli("data", "check", rows, "--model", base, "--json").json["template"] == "model"
    run = run_on(base, rows, tmp_path / "run", **{"train.steps": 1})
    cli("export", run, "--out", tmp_path / "whole")
    assert (tmp_path / "whole/chat_template.jinja").read_text() == template
    assert (tmp_path / "whole/processor_config.json").read_text() == '{"image_seq_length": 4}'


@pytest.mark.parametrize("stored", [False, True], ids=["four_bit", "stored in 4 bits"])
def test_a_quantised_run_its_folder_and_its_export_score_alike(
    cli, tokenizer, rows, tmp_path, stored
):
    base = saved(tmp_path / "base", small_llama(tokenizer, 64, 2), tokenizer)
    if stored:
        base = saved(
            tmp_path / "small", load_model(ModelSettings(name=base, four_bit=True)), tokenizer
        )
    run = run_on(base, rows, tmp_path / "run", **{"train.steps": 4, "model.four_bit": not stored})
    assert cli("export", run / "adapter", "--out", tmp_path / "whole").code == 0
    assert "quantization_config" not in (tmp_path / "whole/config.json").read_text()
    losses = [
        cli("evaluate", model, "--data", rows, "--json").json["loss"]
        for model in (run, run / "adapter", tmp_path / "whole")
    ]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-3)


def test_an_adapter_is_refused_on_another_base_and_accepted_on_a_copy(
    cli, tokenizer, rows, tmp_path
):
    model = small_llama(tokenizer, 32, 2)
    base = saved(tmp_path / "base", model, tokenizer)
    run = run_on(base, rows, tmp_path / "run", **{"train.steps": 1})
    smaller = saved(tmp_path / "smaller", load(base, dtype=torch.bfloat16), tokenizer)
    assert cli("ask", run, "cow says", "--model", smaller, "--max-tokens", 2).code == 0
    model.model.layers[0].mlp.up_proj.weight.data *= -1
    other = saved(tmp_path / "elsewhere/base", model, tokenizer)
    for path in (run, run / "adapter"):
        ran = cli("export", path, "--model", other, "--out", tmp_path / "whole")
        assert (ran.code, "is another model" in ran.err) == (2, True)
    with pytest.raises(InputError, match="is another model"):
        run_on(other, rows, tmp_path / "next", **{"model.adapter": str(run / "adapter")})
    moved = shutil.move(base, tmp_path / "moved")
    assert cli("ask", run, "cow says", "--model", moved, "--max-tokens", 2).code == 0
    assert cli("ask", run, "cow says", "--model", other).code == 2


def random_model(kind, tiny, folder, **sizes):
    tokenizer = load_tokenizer(tiny)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes)
    torch.manual_seed(0)
    return saved(folder, transformers.AutoModelForCausalLM.from_config(config), tokenizer)


def answers_without_a_cache(learner, rows, most):
    for row in rows:
        ids, said = prompt_ids(learner.encoder.tokenizer, row.prompt), []
        while len(said) < most:
            logits = learner.model(torch.tensor([ids + said]), use_cache=False).logits
            if (token := int(logits[0, -1].argmax())) in learner.encoder.stop_tokens:
                break
            said.append(token)
        yield learner.encoder.tokenizer.decode(said)


def test_checkpointing_leaves_a_layer_s_own_dropout_off(tiny, tmp_path):
    sizes = SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.5}
    learner = learner_of(random_model("opt", tiny, tmp_path, **sizes), top_layers=2)
    plain = train(learner)
    score = Evaluator(learner, ROWS).score(plain)
    torch.testing.assert_close(train(learner, checkpointing=True), plain, atol=1e-5, rtol=0)
    assert Evaluator(learner, ROWS).score(plain).loss == pytest.approx(score.loss, rel=1e-5)


@pytest.fixture
def long_rope(tiny, tmp_path):
    """A learner whose model turns to other rotary frequencies after 96 tokens."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    sizes = SIZES | {"pad_token_id": 0, "initializer_range": 0.5, "max_position_embeddings": 512}
    sizes |= {"rope_parameters": rope, "original_max_position_embeddings": 96}
    return learner_of(random_model("phi3", tiny, tmp_path, **sizes))


def test_scores_keep_their_rows_order_under_long_rope(long_rope):
    adapter = train(long_rope)
    rows = [Sample.of("~" * 200, "a long one"), ROWS[0], Sample.of("~" * 150, "b"), ROWS[1]]
    alone = [token_losses(long_rope, adapter, [row])[0] for row in rows]
    torch.testing.assert_close(token_losses(long_rope, adapter, rows), alone, atol=1e-3, rtol=0)

    chosen, rejected = Sample.of("Go", "~" * 120), Sample.of("Go", "a")
    pair = long_rope.encoder.encode_preference(replace(chosen, rejected=rejected.messages), 512)
    ratios = [long_rope.margins([long_rope.encoder.encode(side)]) for side in (chosen, rejected)]
    torch.testing.assert_close(long_rope.margins([pair]), ratios[0] - ratios[1])


def test_a_long_prompt_changes_no_other_under_long_rope(long_rope):
    learner = long_rope
    adapter, opening = learner.initial(0), len(prompt_ids(learner.encoder.tokenizer, "~"))
    crossing, long = (Sample.of("~" * (length - opening), "a") for length in (94, 200))
    rows = [*ROWS[:4], crossing, long]
    answers = generate_answer_texts(learner, adapter, rows, 8)
    assert answers == list(answers_without_a_cache(learner, rows, 8))
    alone = plain_loss(learner.model, [learner.encoder.encode(row) for row in rows])
    assert Evaluator(learner, rows).score(adapter).loss == pytest.approx(alone.item(), rel=1e-4)


SMALL = {"hidden_size": 32, "num_hidden_layers": 3, "initializer_range": 0.3}
RECURRENT = {
    "mamba": SMALL | {"state_size": 4},
    "falcon_mamba": SMALL | {"state_size": 4},
    "mamba2": SMALL
    | {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "recurrent_gemma": SIZES | {"lru_width": 32, "attention_window_size": 16},
    "jamba": SIZES
    | {
        "num_key_value_heads": 2,
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
    },
}


@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_models_train_every_default_module_and_answer(kind, tiny, tmp_path):
    learner = learner_of(random_model(kind, tiny, tmp_path, **RECURRENT[kind]), top_layers=3)
    adapter = train(learner, count=2)
    assert all(tensor.any() for tensor in adapter.values())
    answers = generate_answer_texts(learner, adapter, ROWS[:2], 5)
    assert answers == list(answers_without_a_cache(learner, ROWS[:2], 5))
