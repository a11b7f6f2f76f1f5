"""Adapters of a chosen size, for the speed benchmarks."""

import torch
from torch import Tensor

Adapter = dict[str, Tensor]

LLAMA_7B = ([(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)]) * 32
"""Every linear layer of Llama 2 7B, as (outputs, inputs)."""


def federation(
    members: int, modules: list[tuple[int, int]], rank: int
) -> tuple[Adapter, list[Adapter]]:
    """A base, and members who each took a common step and a private one from it."""
    stream = torch.Generator().manual_seed(0)
    shapes = {}
    for number, (outputs, inputs) in enumerate(modules):
        shapes[f"layers.{number}.lora_A.weight"] = (rank, inputs)
        shapes[f"layers.{number}.lora_B.weight"] = (outputs, rank)

    def near(centre: Adapter, spread: float) -> Adapter:
        return {
            key: torch.randn(tensor.shape, generator=stream).mul_(spread).add_(tensor)
            for key, tensor in centre.items()
        }

    base = near({key: torch.zeros(shape) for key, shape in shapes.items()}, 0.01)
    goal = near(base, 0.002)
    return base, [near(goal, 0.002) for _ in range(members)]
