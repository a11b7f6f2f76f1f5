"""Adapters of a chosen size, for the speed benchmarks."""

import torch
from torch import Tensor

Adapter = dict[str, Tensor]

LLAMA_7B = ([(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)]) * 32
"""Every linear layer of Llama 2 7B, as (outputs, inputs)."""


def move_adapter(adapter: Adapter, to: torch.device | torch.dtype | str) -> Adapter:
    """Return the adapter on another device, or in another type."""
    return {key: tensor.to(to) for key, tensor in adapter.items()}


def make_adapters(
    members: int, modules: list[tuple[int, int]], rank: int
) -> tuple[Adapter, list[Adapter]]:
    """Make a random base adapter, and an adapter for each member.

    Every member takes the same step from the base, and then a random step of the same size.
    """
    rng = torch.Generator().manual_seed(0)
    zeros = {}
    for number, (outputs, inputs) in enumerate(modules):
        zeros[f"layers.{number}.lora_A.weight"] = torch.zeros(rank, inputs)
        zeros[f"layers.{number}.lora_B.weight"] = torch.zeros(outputs, rank)

    def add_noise(adapter: Adapter, spread: float) -> Adapter:
        return {
            key: torch.randn(tensor.shape, generator=rng).mul_(spread).add_(tensor)
            for key, tensor in adapter.items()
        }

    base = add_noise(zeros, 0.01)
    del zeros  # or it would count towards a benchmark's peak memory
    goal = add_noise(base, 0.002)
    return base, [add_noise(goal, 0.002) for _ in range(members)]
