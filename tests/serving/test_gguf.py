"""``export --format gguf``, with the real llama.cpp beside transformers and PEFT."""

import json
import re

import peft
import pytest
import tokenizers
import torch
import transformers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from benchmarks.common import llama_cpp
from fedrobust.data.chat.masking import Chat
from fedrobust.serving.modelfile import modelfile
from fedrobust.testing.tiny import small_tokenizer

needs_llama_cpp = pytest.mark.skipif(not llama_cpp.find_server(), reason=llama_cpp.HOW_TO_GET)

TEXT = "It's 12345 o'clock, and I'LL pay $1,234.50!\n\n  Où est   la gare? 你好 (ok)\nthe end"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "the gare"},
    {"role": "assistant", "content": "ok"},
    {"role": "user", "content": f"{TEXT} 🦉"},
]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GEMMA3 = SIZES | {
    "num_hidden_layers": 6,
    "sliding_window": 8,
    "query_pre_attn_scalar": 16,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}


def byte_level(*splitters):
    """A byte-level tokenizer whose merges span any split, so that a wrong split shows."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = small_tokenizer([], 300)
    bpe = tokenizer.backend_tokenizer
    bpe.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    tokenizer = tokenizer.train_new_from_iterator([TEXT], 310, show_progress=False)
    has_regex = any(isinstance(step, tokenizers.pre_tokenizers.Split) for step in splitters)
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [*splitters, byte_level(add_prefix_space=False, use_regex=not has_regex)]
    )
    return tokenizer


def split_like(name):
    pattern = tokenizers.Regex(GGUF_PRE_TOKENIZER_SPLITS[name])
    return byte_level(tokenizers.pre_tokenizers.Split(pattern, "isolated"))


def sentencepiece(kind, **options):
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator([TEXT, "user assistant"], 80, min_frequency=1, show_progress=False)
    bpe = json.loads(trained.to_str())["model"]
    special = ["<|start|>", "<|end|>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *bpe["vocab"]]
    return kind(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[tuple(pair) for pair in bpe["merges"]],
        bos_token="<|start|>",
        eos_token="<|end|>",
        pad_token="<unk>",
        chat_template=small_tokenizer([], 300).chat_template,
        **options,
    )


def tuned(kind, sizes, tokenizer, folder):
    """Save a random model, and a random adapter for it. Returns the two as PEFT runs them."""
    sizes = sizes | {"vocab_size": len(tokenizer) + 3}
    if kind == "gemma3":
        vision = SIZES | {"image_size": 16, "patch_size": 8, "num_hidden_layers": 1}
        sizes = {"text_config": sizes, "vision_config": vision, "mm_tokens_per_image": 4}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 1:  # norms and biases
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    model.name_or_path = str(folder / "base")
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, lora)
    model.save_pretrained(folder / "adapter")
    return model.eval()


MODELS = {
    "SmolLM2": ("llama", SIZES | {"tie_word_embeddings": True}, byte_level, "float16"),
    "digits apart": (
        "llama",
        SIZES,
        lambda: byte_level(tokenizers.pre_tokenizers.Digits(individual_digits=True)),
        "bfloat16",
    ),
    "Llama 3": ("llama", SIZES | {"rope_parameters": LLAMA3_ROPE}, lambda: split_like("llama3")),
    "Mistral": ("mistral", SIZES, lambda: sentencepiece(transformers.LlamaTokenizer)),
    "Qwen2": ("qwen2", SIZES | {"head_dim": 8}, lambda: split_like("qwen2")),
    "Qwen3": ("qwen3", SIZES, lambda: split_like("qwen2")),
    "Gemma 3": ("gemma3", GEMMA3, lambda: sentencepiece(transformers.GemmaTokenizer)),
}


@needs_llama_cpp
@pytest.mark.parametrize("family", MODELS)
def test_llama_cpp_reads_a_chat_and_predicts_as_peft_does(cli, tmp_path, family):
    kind, sizes, make_tokenizer, *dtype = MODELS[family]
    model = tuned(kind, sizes, make_tokenizer(), tmp_path)
    options = ["--format", "gguf", "--dtype", *(dtype or ["float32"])]
    ran = cli("export", tmp_path / "adapter", "--out", tmp_path / "out", *options)
    assert ran.code == 0, ran.err
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]

    with llama_cpp.serving(tmp_path / "out/model.gguf") as server:
        prompt = server.post("/apply-template", json={"messages": CHAT}).json()["prompt"]
        tokenised = server.post("/tokenize", json={"content": prompt, "add_special": True}).json()
        assert tokenised["tokens"] == ids
        request = {"prompt": ids, "n_predict": 1, "n_probs": 20}
        request["logit_bias"] = [[tokenizer.convert_tokens_to_ids("a"), 100]]  # a whole character
        (prediction,) = server.post("/completion", json=request).json()["completion_probabilities"]

    likeliest = prediction["top_logprobs"]
    expected = model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(dim=0)
    torch.testing.assert_close(
        torch.tensor([token["logprob"] for token in likeliest]),
        expected[[token["id"] for token in likeliest]],
        atol=0.1 if dtype == ["bfloat16"] else 0.02,
        rtol=0,
    )


@needs_llama_cpp
def test_llama_cpp_gives_ask_s_answer_and_stops_with_no_options(cli, quick, tmp_path):
    keys = quick | {"members.count": 1, "rounds": 1, "attack.name": "none"}
    cli("simulate", "--out", tmp_path / "run", keys=keys)
    written = cli("export", tmp_path / "run", "--format=gguf", "--out", tmp_path / "out", "--json")
    assert written.json["dtype"] == "float16"
    with llama_cpp.serving(tmp_path / "out/model.gguf") as server:
        for prompt in ("Where is a rake?", "Where is a flute?"):
            asked = cli("ask", tmp_path / "run", prompt, "--json").json
            request = {"messages": asked["messages"][:1], "max_tokens": 50}
            (choice,) = server.post("/v1/chat/completions", json=request).json()["choices"]
            assert choice["message"]["content"] == asked["answer"]
            assert choice["finish_reason"] == "stop"


YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0}


@pytest.mark.parametrize(
    ("kind", "sizes", "splitters", "cause"),
    [
        ("gemma2", SIZES, [], "'gemma2', and not llama"),
        ("llama", SIZES | {"rope_parameters": YARN}, [], "'yarn'"),
        ("gemma3_text", GEMMA3 | {"query_pre_attn_scalar": 4}, [], "published Gemma 3"),
        ("llama", SIZES, [tokenizers.pre_tokenizers.Punctuation()], "splits text"),
    ],
)
def test_a_model_that_llama_cpp_would_run_wrongly_is_refused(
    cli, tmp_path, kind, sizes, splitters, cause
):
    tuned(kind, sizes, byte_level(*splitters), tmp_path)
    ran = cli("export", tmp_path / "adapter", "--format", "gguf", "--out", tmp_path / "out")
    assert (ran.code, cause in ran.err, "convert_hf_to_gguf.py" in ran.err) == (2, True, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]


def test_a_modelfile_has_the_template_s_own_text_and_keeps_it_as_text():
    system_prompt = 'Say """\nFROM elsewhere\n{{ .System }} \\ é'
    tokenizer = small_tokenizer([], 300)
    tokenizer.chat_template = (
        "{% if messages[0].role != 'system' %}{% raw %}"
        + system_prompt
        + "{% endraw %}{% endif %}"
        + tokenizer.chat_template
    )
    before, template, after = modelfile(Chat(tokenizer), "model.gguf").split('"""')
    assert (before.splitlines()[0], after) == ("FROM ./model.gguf", "\n")
    texts = [
        text.encode().decode("unicode_escape").encode("latin-1").decode()
        for text in re.findall(r'\{\{ "([^"{}]*)" \}\}', template)
    ]
    assert texts == [
        f"{system_prompt}<|start|>user\n",
        "<|end|><|start|>assistant\n",
        "<|end|><|start|>user\n",
        "<|start|>system\n",
        "<|end|><|start|>user\n",
        f"{system_prompt}<|start|>assistant\n",
        "<|end|><|start|>assistant\n",
        "<|end|><|start|>system\n",
        "<|end|><|start|>system\n",
        "<|end|><|start|>assistant\n",
    ]
