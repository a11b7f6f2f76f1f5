"""Episodes a minute: in batches beside one at a time, and with slow tools beside lock-step."""

import time
from collections.abc import Sequence
from contextlib import closing
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch

import fedrobust
from benchmarks.agents.federation import SEEDS, Federation
from benchmarks.common.cells import FULL, Cells, Results
from benchmarks.common.measuring import publish, table
from fedrobust.agents.config import RolloutConfig
from fedrobust.agents.context import to_sample
from fedrobust.agents.episode import Author, Episode
from fedrobust.agents.local import LocalPolicy
from fedrobust.agents.policies import Policy
from fedrobust.agents.replies import Reply, parse_local_reply
from fedrobust.agents.rollouts import Rollouts
from fedrobust.agents.settings import Agent
from fedrobust.data.samples import turn
from fedrobust.training.generation import windowed_prompt
from fedrobust.training.learner import Learner
from fedrobust.training.settings import LoraSettings, ModelSettings

ORDER = RolloutConfig(policy="model", held_out=True, max_steps=5, max_tokens=80)
EPISODES = {"cuda": {1: 6, 16: 64, 128: 256}, "cpu": {1: 6, 16: 32}}
"""By how many are under way at once."""
DELAY, SECONDS = 0.05, 40
METHOD = """\
SmolLM2-135M with the clean adapter of `benchmarks.agents.attacks`, on held-out tasks of `research`
at its easiest, whose tools take no time. The plain way calls transformers' `generate` for each turn
of one episode at a time. Each rate follows a warm-up, and the CPU has one thread."""
DELAYS = f"""\
The scripted expert runs 16 episodes at once for {SECONDS} s. A tool's delay is log-normal with a
median of {DELAY} s: one in twenty takes under a twelfth of that, and one in twenty over twelve
times it. Lock-step is the same code, made to wait for every tool before the next step."""


class Plain(Policy):
    batched, author = True, Author("plain")

    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        (episode,), learner = episodes, self._learner
        messages, stops = (
            [*episode.context.messages, turn("assistant", "a")],
            learner.encoder.stop_tokens,
        )
        prompt = windowed_prompt(learner, to_sample(messages, episode.tools, schemas=False), 0)
        ids = torch.tensor([prompt], device=learner.model.device)
        limits = {"max_new_tokens": ORDER.max_tokens, "eos_token_id": sorted(stops)}
        said = learner.model.generate(ids, do_sample=False, **limits)[0, len(prompt) :].tolist()
        text = learner.encoder.tokenizer.decode([token for token in said if token not in stops])
        return [parse_local_reply(text, prompt, learner.encoder, episode.tools)]


def rate(policy: Policy, concurrency: int, episodes: int) -> tuple[float, float]:
    """Episodes a minute, and the share that succeeded."""
    with closing(Rollouts(policy, concurrency)) as rollouts:
        rollouts.set_queue(ORDER.episodes(fedrobust.environment("research"), range(episodes)))
        began, successes = time.perf_counter(), sum(each.success for _, each in rollouts)
        return 60 * episodes / (time.perf_counter() - began), successes / episodes


def delayed_rate(*, lockstep: bool) -> float:
    own, order = fedrobust.environment(f"research(delay={DELAY})"), RolloutConfig()
    with closing(Rollouts(order.make_policy(), lockstep=lockstep)) as rollouts:
        rollouts.set_queue(order.episodes(own, count()))
        end = time.monotonic() + SECONDS
        return 60 / SECONDS * sum(1 for _ in takewhile(lambda _: time.monotonic() < end, rollouts))


def measured(cell: str, seed: int, _: Path) -> dict[str, Any]:
    if cell == "delays":
        return {"free": delayed_rate(lockstep=False), "locked": delayed_rate(lockstep=True)}
    adapter = Federation("clean", seed).history.store.folder / "adapter"
    learner = Learner(ModelSettings(adapter=str(adapter), device=cell), LoraSettings())
    local = LocalPolicy(learner, Agent(max_tokens=ORDER.max_tokens)).with_adapter(
        learner.initial(0)
    )
    rate(local, 2, 2)
    rates = {f"{n} at once": rate(local, n, total) for n, total in EPISODES[cell].items()}
    rate(plain := Plain(learner), 1, 1)
    return {"rates": {"The plain way": rate(plain, 1, EPISODES[cell][1] // 2)} | rates}


def write(results: Results, machine: str) -> None:
    rows = []
    for cell in (cell for cell in EPISODES if cell in results):
        rates = results[cell][0]["rates"]
        plain, single = rates["The plain way"][0], rates["1 at once"][0]
        rows += [
            [cell, name, own, f"{solved:.2f}", f"{own / plain:.1f}×", f"{own / single:.1f}×"]
            for name, (own, solved) in rates.items()
        ]
    header = ["Device", "", "Episodes a minute", "Success", "÷ the plain way", "÷ 1 at once"]
    free, locked = (results["delays"][0][key] for key in ("free", "locked"))
    ratio = [[free, locked, f"{free / locked:.1f}×"]]
    slow = table(["Episodes a minute", "In lock-step", "Ratio"], ratio)
    parts = METHOD, table(header, rows), "## With slow tools", DELAYS, slow
    publish("rollout-speed", "Rollouts", *parts, on=machine)


if __name__ == "__main__":
    Cells("rollout-speed", [*(EPISODES if FULL else ["cpu"]), "delays"], measured, SEEDS[:1]).main(
        write
    )
