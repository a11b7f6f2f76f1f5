"""What a user would write without fedrobust, for the commands that have such a way.

`command_speed` runs each in a process of its own, so each imports only what it needs.
"""

import json
from pathlib import Path


def convert(source: str, out: str) -> None:
    """Read a CSV file and write JSON Lines, with Hugging Face's ``datasets``."""
    import datasets

    datasets.Dataset.from_csv(source, cache_dir=f"{out}.cache").to_json(out)


def merge(out: str, *adapters: str) -> None:
    """Average adapters factor by factor, which has no defence and is not the mean of the models."""
    from safetensors.torch import load_file, save_file

    tensors = [load_file(Path(adapter) / "adapter_model.safetensors") for adapter in adapters]
    save_file({key: sum(one[key] for one in tensors) / len(tensors) for key in tensors[0]}, out)


def answer(adapter: str, rows: str, max_new_tokens: str) -> None:
    """Answer the prompts of a JSON Lines file, with PEFT and ``generate`` in bf16."""
    import peft
    import torch
    import transformers

    model = peft.AutoPeftModelForCausalLM.from_pretrained(
        adapter, dtype=torch.bfloat16, use_kernels=False
    )
    base_name = model.active_peft_config.base_model_name_or_path
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_name, padding_side="left")
    prompts = [json.loads(line)["prompt"] for line in Path(rows).read_text().splitlines()]
    for start in range(0, len(prompts), 32):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts[start : start + 32]]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=int(max_new_tokens), do_sample=False)
        print(tokenizer.batch_decode(output))
