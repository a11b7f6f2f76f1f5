"""Episodes a minute: in batches beside one at a time, and with slow tools beside lock-step."""

import time
from collections.abc import Sequence
from contextlib import closing
from itertools import count
from pathlib import Path

import torch

import fedrobust
from benchmarks.agents.federation import SEEDS, Federation
from benchmarks.common.cells import ON_GPU, Cells, Result, Results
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

CONFIG = RolloutConfig(policy="model", held_out=True, max_steps=5, max_tokens=80)
EPISODES = {"cuda": {1: 6, 16: 64, 128: 256}, "cpu": {1: 6, 16: 32}}
"""How many episodes are timed, by device and by how many are under way at once."""
DELAY = 0.05
SECONDS = 40
METHOD = """\
SmolLM2-135M with the clean adapter of `benchmarks.agents.attacks`, on held-out tasks of `research`
at its easiest, whose tools take no time. The plain way calls transformers' `generate` for each turn
of one episode at a time. Each rate follows a warm-up, and the CPU has one thread."""
DELAYS = f"""\
The scripted expert runs 16 episodes at once for {SECONDS} s. A tool's delay is log-normal with a
median of {DELAY} s: one in twenty takes under a twelfth of that, and one in twenty over twelve
times it. Lock-step is the same code, made to wait for every tool before the next step."""


class PlainPolicy(Policy):
    """The baseline: transformers' ``generate``, for one turn of one episode at a time."""

    batched = True
    author = Author("plain")

    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        (episode,) = episodes
        learner = self._learner
        stops = learner.encoder.stop_tokens
        # A prompt is what comes before a sample's last answer, so any answer will do.
        messages = [*episode.context.messages, turn("assistant", "a")]
        prompt = windowed_prompt(learner, to_sample(messages, episode.tools, schemas=False), 0)
        ids = torch.tensor([prompt], device=learner.model.device)
        output = learner.model.generate(
            ids, do_sample=False, max_new_tokens=CONFIG.max_tokens, eos_token_id=sorted(stops)
        )
        answer = [token for token in output[0, len(prompt) :].tolist() if token not in stops]
        text = learner.encoder.tokenizer.decode(answer)
        return [parse_local_reply(text, prompt, learner.encoder, episode.tools)]


def time_episodes(policy: Policy, concurrency: int, episodes: int) -> tuple[float, float]:
    """Return the episodes a minute, and the share that succeeded."""
    with closing(Rollouts(policy, concurrency)) as rollouts:
        rollouts.set_queue(CONFIG.episodes(fedrobust.environment("research"), range(episodes)))
        began = time.perf_counter()
        successes = sum(trajectory.success for _, trajectory in rollouts)
        return 60 * episodes / (time.perf_counter() - began), successes / episodes


def time_slow_tools(*, lockstep: bool) -> float:
    """Return the scripted expert's episodes a minute, when its tools take time."""
    environment = fedrobust.environment(f"research(delay={DELAY})")
    config = RolloutConfig()
    with closing(Rollouts(config.make_policy(environment), lockstep=lockstep)) as rollouts:
        rollouts.set_queue(config.episodes(environment, count()))
        end = time.monotonic() + SECONDS
        finished = 0
        for _ in rollouts:
            if time.monotonic() >= end:
                break
            finished += 1
        return 60 / SECONDS * finished


def measure(cell: str, seed: int, _folder: Path) -> Result:
    """A cell is ``delays``, or the name of a device."""
    if cell == "delays":
        return {"free": time_slow_tools(lockstep=False), "locked": time_slow_tools(lockstep=True)}
    adapter = Federation("clean", seed).history.store.folder / "adapter"
    learner = Learner(ModelSettings(adapter=str(adapter), device=cell), LoraSettings())
    settings = Agent(max_tokens=CONFIG.max_tokens)
    local = LocalPolicy(learner, settings).with_adapter(learner.initial(0))

    time_episodes(local, concurrency=2, episodes=2)  # a warm-up
    rates = {}
    for concurrency, episodes in EPISODES[cell].items():
        rates[f"{concurrency} at once"] = time_episodes(local, concurrency, episodes)

    plain = PlainPolicy(learner)
    time_episodes(plain, concurrency=1, episodes=1)  # a warm-up
    plain_rate = time_episodes(plain, concurrency=1, episodes=EPISODES[cell][1] // 2)
    return {"rates": {"The plain way": plain_rate} | rates}


def _batching_table(results: Results) -> str:
    rows = []
    for device in EPISODES:
        if device not in results:
            continue
        rates = results[device][0]["rates"]
        plain_rate, _ = rates["The plain way"]
        single_rate, _ = rates["1 at once"]
        for label, (rate, solved) in rates.items():
            ratios = [f"{rate / plain_rate:.1f}×", f"{rate / single_rate:.1f}×"]
            rows.append([device, label, rate, f"{solved:.2f}", *ratios])
    header = ["Device", "", "Episodes a minute", "Success", "÷ the plain way", "÷ 1 at once"]
    return table(header, rows)


def _slow_tools_table(result: Result) -> str:
    row = [result["free"], result["locked"], f"{result['free'] / result['locked']:.1f}×"]
    return table(["Episodes a minute", "In lock-step", "Ratio"], [row])


def write_page(results: Results, machine: str) -> None:
    publish(
        "rollout-speed",
        "Rollouts",
        METHOD,
        _batching_table(results),
        "## With slow tools",
        DELAYS,
        _slow_tools_table(results["delays"][0]),
        on=machine,
    )


if __name__ == "__main__":
    devices = list(EPISODES) if ON_GPU else ["cpu"]
    Cells("rollout-speed", [*devices, "delays"], measure, SEEDS[:1]).main(write_page)
