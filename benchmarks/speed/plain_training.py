"""The peers that training is compared with: plain transformers with PEFT, and TRL."""

import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

from fedrobust.data.tokens import Tokens
from fedrobust.training.batches import Batch
from fedrobust.training.quantisation import import_bitsandbytes
from fedrobust.training.settings import LoraSettings

DEFAULT_MODULES = ["q_proj", "v_proj", "o_proj", "down_proj"]
LEARNING_RATE = 1e-4


def load_base_model(name: str, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
    import_bitsandbytes()
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, device_map=str(device), use_kernels=False, **options
    )


def lora_config(lora: LoraSettings) -> peft.LoraConfig:
    modules = "all-linear" if lora.modules == ["all-linear"] else lora.modules or DEFAULT_MODULES
    return peft.LoraConfig(r=lora.rank, lora_alpha=lora.scale * lora.rank, target_modules=modules)


def pad_and_label(batch: Batch, device: torch.device) -> dict[str, Tensor]:
    """Pad a batch to its longest row, and put labels on the answers."""
    ids = torch.zeros(len(batch), max(len(row.ids) for row in batch), dtype=torch.long)
    mask = torch.zeros_like(ids)
    labels = torch.full_like(ids, -100)
    for index, row in enumerate(batch):
        ids[index, : len(row.ids)] = torch.tensor(row.ids)
        mask[index, : len(row.ids)] = 1
        labels[index, list(row.trained)] = ids[index, list(row.trained)]
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {key: tensor.to(device) for key, tensor in inputs.items()}


def train_plainly(model: Any, batches: Sequence[Batch], half: torch.dtype) -> None:
    """The loop of any tutorial, under autocast to ``half``."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, LEARNING_RATE)
    for batch in batches:
        with torch.autocast(model.device.type, half):
            loss = model(**pad_and_label(batch, model.device), use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()


def _completion_row(row: Tokens) -> dict[str, list[int]]:
    """A row as TRL takes it, with a mask that is 1 from the answer on."""
    answer_start = row.trained[0]
    mask = [0] * answer_start + [1] * (len(row.ids) - answer_start)
    return {"input_ids": list(row.ids), "completion_mask": mask}


def time_trl(
    name: str,
    lora: LoraSettings,
    batches: Sequence[Batch],
    device: torch.device,
    half: torch.dtype,
    warm_up: int,
) -> float:
    """``SFTTrainer``'s tokens a second, with packing, and with as many tokens in a step.

    It gets FlashAttention and Liger's kernels where they are installed, and no checkpointing.
    """
    import datasets
    import trl

    cuda = device.type == "cuda"
    rows = [row for batch in batches for row in batch]
    longest = max(len(row.ids) for row in rows)
    step_tokens = sum(len(row.ids) for row in rows) / len(batches)
    packs = max(1, round(step_tokens / max(longest, 1024)))
    marks = []  # the time and the tokens so far, after each step

    class Clock(transformers.TrainerCallback):
        def on_step_end(
            self, _settings: Any, state: Any, *_arguments: Any, **_options: Any
        ) -> None:
            if cuda:
                torch.cuda.synchronize()
            marks.append((time.perf_counter(), int(state.num_input_tokens_seen)))

    table = [_completion_row(row) for row in rows]
    flash = {"attn_implementation": "flash_attention_2"} if cuda and find_spec("flash_attn") else {}
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=packs,
            max_length=max(longest, round(step_tokens / packs)),
            packing=True,
            completion_only_loss=True,
            gradient_checkpointing=False,
            use_liger_kernel=cuda and find_spec("liger_kernel") is not None,
            learning_rate=LEARNING_RATE,
            bf16=half == torch.bfloat16,
            fp16=half == torch.float16,
            use_cpu=not cuda,
            include_num_input_tokens_seen="all",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        settings._n_gpu = 1 if cuda else 0  # or it would take every card
        trl.SFTTrainer(
            load_base_model(name, device, half if cuda else torch.float32, **flash),
            settings,
            train_dataset=datasets.Dataset.from_list(table),
            processing_class=transformers.AutoTokenizer.from_pretrained(name),
            peft_config=lora_config(lora),
            callbacks=[Clock()],
        ).train()
    began, tokens_before = marks[warm_up - 1]
    ended, tokens_after = marks[-1]
    return (tokens_after - tokens_before) / (ended - began)
