"""An export is made a layer at a time, and is the model that a learner scores.

``tests/training/test_published_models.py`` has adapters with embeddings and templates of their own.
"""

import json
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fedrobust.api.tuned import TunedModel
from fedrobust.lora.publishing import BASE_NOTE
from fedrobust.serving import transformers_folder
from fedrobust.serving.checkpoint import Checkpoint
from fedrobust.testing.tiny import small_tokenizer

SIZES = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
LLAMA = SIZES | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 32}
VISION = SIZES | {"intermediate_size": 8, "image_size": 16, "patch_size": 8, "num_hidden_layers": 1}
IDS = torch.arange(5, 25)[None]


def tuned(folder, kind="llama", sizes=LLAMA, modules=("q_proj",), **saving):
    """Save a random model in ``base``, and return the folder of a random adapter for it."""
    tokenizer = small_tokenizer([], 300)
    torch.manual_seed(0)
    sizes = sizes | {"vocab_size": len(tokenizer), "initializer_range": 0.1}
    if kind == "gemma3":
        sizes = {"text_config": sizes, "vision_config": VISION, "mm_tokens_per_image": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder / "base", **saving)
    tokenizer.save_pretrained(folder / "base")
    model.name_or_path = str(folder / "base")
    lora = peft.LoraConfig(
        target_modules=list(modules), init_lora_weights=False, fan_in_fan_out=kind == "gpt2"
    )
    peft.get_peft_model(model, lora).save_pretrained(folder / "adapter")
    return folder / "adapter"


def assert_export_is_what_is_scored(cli, adapter):
    out = adapter.with_name("out")
    ran = cli("export", adapter, "--out", out)
    assert ran.code == 0, ran.err
    exported, report = transformers.AutoModelForCausalLM.from_pretrained(
        out, output_loading_info=True, use_kernels=False
    )
    assert not any(report.values())
    scored = TunedModel.load(adapter, None)
    scored.learner.load_adapter(scored.adapter)
    expected = scored.learner.model(input_ids=IDS).logits
    torch.testing.assert_close(exported(input_ids=IDS).logits, expected, atol=1e-4, rtol=1e-4)
    return out


@pytest.mark.parametrize(
    ("kind", "sizes", "modules", "four_bit"),
    [
        ("gpt2", SIZES, ["c_attn", "c_proj"], False),
        ("gpt2", SIZES, ["c_attn", "c_proj"], True),
        ("mixtral", LLAMA | {"num_local_experts": 3}, ["q_proj"], False),
        ("gemma3", LLAMA, ["q_proj"], False),
    ],
    ids=["Conv1D", "Conv1D in 4 bits", "fused experts", "renamed layers"],
)
def test_weights_that_change_as_they_load_are_saved_as_they_were_stored(
    cli, tmp_path, kind, sizes, modules, four_bit
):
    adapter = tuned(tmp_path, kind, sizes, modules)
    if four_bit:
        (adapter / BASE_NOTE).write_text('{"four_bit": true}')
    out = assert_export_is_what_is_scored(cli, adapter)
    stored, saved = (load_file(path / "model.safetensors") for path in (tmp_path / "base", out))
    assert saved.keys() == stored.keys()


def test_one_layer_is_held_at_a_time_even_if_it_is_stored_in_several_files(
    cli, tmp_path, monkeypatch
):
    storages = weakref.WeakSet()
    held_before_each_part = []
    take = Checkpoint.take

    def counting_take(checkpoint):
        held_before_each_part.append(len(storages))
        weights = take(checkpoint)
        storages.update(weight.untyped_storage() for weight in weights.values())
        assert storages
        return weights

    monkeypatch.setattr(Checkpoint, "take", counting_take)
    monkeypatch.setattr(transformers_folder, "_SHARD_BYTES", 1)
    out = assert_export_is_what_is_scored(cli, tuned(tmp_path, max_shard_size="40KB"))
    assert held_before_each_part == [0, 0, 0, 0]
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) == 4


@pytest.mark.parametrize("key", ["lm_head.weight", "model.layers.2.mlp.up_proj.weight"])
def test_a_base_model_that_lacks_a_weight_is_refused(cli, tmp_path, key):
    adapter = tuned(tmp_path)
    weights = load_file(tmp_path / "base/model.safetensors")
    save_file(
        {name: weight.clone() for name, weight in weights.items() if name != key},
        tmp_path / "base/model.safetensors",
    )
    ran = cli("export", adapter, "--out", tmp_path / "out")
    assert (ran.code, key in ran.err) == (2, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]


@pytest.mark.parametrize("damage", [lambda b: b * torch.nan, lambda b: b[1:]], ids=["NaN", "shape"])
def test_an_adapter_that_does_not_fit_is_refused(cli, tmp_path, damage):
    path = tuned(tmp_path) / "adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    key = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"
    save_file(tensors | {key: damage(tensors[key])}, path)
    ran = cli("export", path.parent, "--out", tmp_path / "out")
    assert (ran.code, "layers.1.self_attn.q_proj" in ran.err) == (2, True)
