"""What `export_speed` runs in processes of their own, with only transformers and PEFT."""

import peft
import torch
import transformers

MODULES = ["q_proj", "v_proj", "o_proj", "down_proj"]


def merge_and_save(base: str, adapter: str, out: str, dtype: str) -> None:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype, use_kernels=False)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(out)


def save_random_adapter(base: str, adapter: str) -> None:
    """Also reads the base model's files once, so that both ways find them in the page cache."""
    from fedrobust.training.quantisation import import_bitsandbytes

    import_bitsandbytes()  # or PEFT's import of it would fetch code from the hub
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(base, use_kernels=False)
    assert all(weight.isfinite().all() for weight in model.parameters())
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=8, target_modules=MODULES, init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(adapter)
