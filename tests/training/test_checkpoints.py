"""Multimodal and hybrid checkpoints: their adapters must fit the checkpoint's own class."""

import httpx
import peft
import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError

import fedrobust
from fedrobust.api.tuned import TunedModel
from fedrobust.training.evaluation import Evaluator
from fedrobust.training.generation import generate_answer_texts, windowed_prompt
from fedrobust.training.tokenizers import load_tokenizer
from tests.training.test_learner import ROWS, learner_of, plain_loss, save, train

TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 700}
QWEN_VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 32}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1}
CONFIGS = {
    "qwen3_5": {"text_config": TEXT | LINEAR, "vision_config": QWEN_VISION},
    "qwen3_vl": {"text_config": TEXT | ROPE, "vision_config": QWEN_VISION},
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": TEXT | {"model_type": "pixtral"},
    },
    "nemotron_h": TEXT | MAMBA | {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3},
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_server_that_loads_the_checkpoints_own_class_gets_the_tuned_model(tiny, tmp_path, kind):
    config, loader = transformers.AutoConfig.for_model(kind, **CONFIGS[kind]), "ImageTextToText"
    loader = getattr(transformers, f"AutoModelFor{'CausalLM' if kind == 'nemotron_h' else loader}")
    torch.manual_seed(0)
    loader.from_config(config).save_pretrained(folder := tmp_path / "model")
    load_tokenizer(tiny).save_pretrained(folder)
    learner = learner_of(folder, top_layers=0)
    adapter, evaluator = train(learner, count=8), Evaluator(learner, ROWS[:3])
    loss = evaluator.score(adapter).loss
    assert loss < evaluator.score(learner.initial(0)).loss - 0.02

    saved = save(learner, adapter, tmp_path / "adapter")
    served = peft.PeftModel.from_pretrained(loader.from_pretrained(folder), saved)
    rows = [learner.encoder.encode(row) for row in ROWS[:3]]
    assert plain_loss(served, rows).item() == pytest.approx(loss, abs=1e-3)
    ids = torch.tensor([windowed_prompt(learner, ROWS[0], 3)])
    said = served.generate(input_ids=ids, max_new_tokens=3, do_sample=False)[0, ids.shape[1] :]
    expected = learner.encoder.tokenizer.decode(said, skip_special_tokens=True)
    assert generate_answer_texts(learner, adapter, ROWS[:3], 3)[0] == expected
    tuned = TunedModel.load(tmp_path / "adapter", None)
    assert tuned.answer(ROWS[0].messages[:1], 3).text == expected


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    def refuse(*_, **__):
        response = httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1"))
        raise OSError("no access") from GatedRepoError("401", response=response)

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", refuse)
    monkeypatch.setattr("fedrobust.training.loading.is_local", lambda _: False)
    with pytest.raises(fedrobust.InputError, match=r"is gated.*hf auth login"):
        load_tokenizer("lab/gated")
