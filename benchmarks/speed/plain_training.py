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

from fedrobust.training.batches import Batch
from fedrobust.training.quantisation import import_bitsandbytes
from fedrobust.training.settings import LoraSettings

USUAL = ["q_proj", "v_proj", "o_proj", "down_proj"]
RATE = 1e-4


def base_model(name: str, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
    import_bitsandbytes()
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, device_map=str(device), use_kernels=False, **options
    )


def lora_config(lora: LoraSettings) -> peft.LoraConfig:
    modules = "all-linear" if lora.modules == ["all-linear"] else lora.modules or USUAL
    return peft.LoraConfig(r=lora.rank, lora_alpha=lora.scale * lora.rank, target_modules=modules)


def labelled(batch: Batch, device: torch.device) -> dict[str, Tensor]:
    """Padded to the longest row, with labels on the answers."""
    ids = torch.zeros(len(batch), max(len(row.ids) for row in batch), dtype=torch.long)
    mask, labels = torch.zeros_like(ids), torch.full_like(ids, -100)
    for at, row in enumerate(batch):
        ids[at, : len(row.ids)], mask[at, : len(row.ids)] = torch.tensor(row.ids), 1
        labels[at, list(row.trained)] = ids[at, list(row.trained)]
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {key: tensor.to(device) for key, tensor in inputs.items()}


def plain_steps(model: Any, batches: Sequence[Batch], half: torch.dtype | None) -> None:
    """The loop of any tutorial, under autocast to ``half`` if that is given."""
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE)
    for batch in batches:
        with torch.autocast(model.device.type, half, enabled=half is not None):
            loss = model(**labelled(batch, model.device), use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()


def trl_speed(
    name: str,
    lora: LoraSettings,
    batches: Sequence[Batch],
    device: torch.device,
    half: torch.dtype | None,
    warm_up: int,
) -> float:
    """``SFTTrainer``'s tokens a second, with packing, and with as many tokens in a step.

    It gets FlashAttention and Liger's kernels where they are installed, and no checkpointing.
    """
    import datasets
    import trl

    rows, cuda = [row for batch in batches for row in batch], device.type == "cuda"
    longest, marks = max(len(row.ids) for row in rows), []
    step = sum(len(row.ids) for row in rows) / len(batches)
    packs = max(1, round(step / max(longest, 1024)))

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            torch.cuda.synchronize() if cuda else None
            marks.append((time.perf_counter(), int(state.num_input_tokens_seen)))

    table = [
        {
            "input_ids": list(row.ids),
            "completion_mask": [int(at >= row.trained[0]) for at in range(len(row.ids))],
        }
        for row in rows
    ]
    flash = {"attn_implementation": "flash_attention_2"} if cuda and find_spec("flash_attn") else {}
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=packs,
            max_length=max(longest, round(step / packs)),
            packing=True,
            completion_only_loss=True,
            gradient_checkpointing=False,
            use_liger_kernel=cuda and find_spec("liger_kernel") is not None,
            learning_rate=RATE,
            bf16=half == torch.bfloat16,
            fp16=half == torch.float16,
            use_cpu=not cuda,
            include_num_input_tokens_seen="all",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        settings._n_gpu = int(cuda)  # or it would take every card
        trl.SFTTrainer(
            base_model(name, device, half if cuda and half else torch.float32, **flash),
            settings,
            train_dataset=datasets.Dataset.from_list(table),
            processing_class=transformers.AutoTokenizer.from_pretrained(name),
            peft_config=lora_config(lora),
            callbacks=[Clock()],
        ).train()
    (began, first), (ended, last) = marks[warm_up - 1], marks[-1]
    return (last - first) / (ended - began)
