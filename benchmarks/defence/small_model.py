"""Train the small model on which the whole matrix runs.

It is a two-layer Llama, trained from scratch as a language model on the 67 Banking77 intents that
banking77.toml does not use. It never sees a row of the ten that it is later tuned on.
"""

import argparse
import tomllib
from typing import Any

import torch

from benchmarks.common.measuring import RUNS, SCENARIOS
from fedrobust import read_samples
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Encoder
from fedrobust.testing.tiny import small_llama, small_tokenizer

BATCH_SIZE = 32


def read_unused_intents(data: dict[str, Any]) -> list[Sample]:
    """Read the rows whose intents the scenario does not use, with each label as plain words."""
    return [
        row.rewritten(answer=row.answer.lower().replace("_", " "))
        for row in read_samples(SCENARIOS / data["train"])
        if row.answer not in data["labels"]
    ]


def make_batches(encoder: Encoder, rows: list[Sample]) -> list[torch.Tensor]:
    """Batch rows of like length. The padding is -100, which the loss ignores."""
    sequences = sorted((torch.tensor(encoder.encode(row).ids) for row in rows), key=len)
    return [
        torch.nn.utils.rnn.pad_sequence(
            sequences[start : start + BATCH_SIZE], batch_first=True, padding_value=-100
        )
        for start in range(0, len(sequences), BATCH_SIZE)
    ]


def train(model: Any, batches: list[torch.Tensor], epochs: int) -> None:
    # The output layer stays random, or it would learn never to say the ten unseen answers.
    model.lm_head.requires_grad_(False)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    steps = epochs * len(batches)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    torch.manual_seed(0)
    for epoch in range(epochs):
        total = 0.0
        for index in torch.randperm(len(batches)):
            loss = model(batches[index].clamp_min(0), labels=batches[index]).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            total += loss.item()
        print(f"epoch {epoch + 1}: loss {total / len(batches):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=RUNS / "small-model")
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()

    data = tomllib.loads((SCENARIOS / "banking77.toml").read_text())["data"]
    rows = read_unused_intents(data)
    texts = [f"{row.prompt}\n{row.answer}" for row in rows]
    texts += list(data["labels"].values()) * 100  # so that each later answer is one token
    tokenizer = small_tokenizer(texts, 1500)
    encoder = Encoder(tokenizer)
    model = small_llama(tokenizer, width=64, layers=2)
    train(model, make_batches(encoder, rows), arguments.epochs)
    model.save_pretrained(arguments.out)
    tokenizer.save_pretrained(arguments.out)


if __name__ == "__main__":
    main()
