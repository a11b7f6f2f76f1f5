"""Attackers who look for a large update with a small sketch: how much gets into the merge?"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from benchmarks.common.adapters import make_adapters
from benchmarks.common.measuring import publish, table
from benchmarks.privacy.array_federation import ArrayFederation
from fedrobust.aggregation.origin import Origin
from fedrobust.aggregation.spaces.flat import Array
from fedrobust.cli.process import tune_process
from fedrobust.hiding.coordinates import Coordinates
from fedrobust.hiding.shares import INTEGER_LENGTH, Turn, mask_integers
from fedrobust.hiding.sketches import Sketcher
from fedrobust.lora.state_dicts import encode

MEMBERS, ATTACKERS = 10, 3
MODULES = [(576, 576)] * 8
HUGE = 1000
"""The hidden part of a crafted update is this many times as long as an honest update."""
CANDIDATES = 200

Craft = Callable[[Array, int, np.random.Generator], Array]
"""Turns an honest update's integers into those to send. It is also given a sketch's seed."""

METHOD = f"""\
Three of ten members attack one merge of random adapters, with {{size:,}} coordinates, under `even`.
That is the default rule where tasks differ, and the one that lets most through. Each attacker tries
to keep a part out of the sketch that is {HUGE:,} times as long as an honest update, or more.

An attacker's *pull* is its weight in the merge times the true length of what it sent. An honest
member's pull is 1. The table has the mean and the largest over {{trials}} merges.
The last row is a control that no attacker can run: it is given the seed before it signs. It passes
the sketch, and the coordinator then drops the merge, whose sum is longer than the sketches said."""


def _huge_noise(size: int, rng: np.random.Generator) -> Array:
    noise = rng.normal(size=size)
    return noise * (HUGE * INTEGER_LENGTH / np.linalg.norm(noise))


def understate(honest: Array, seed: int, rng: np.random.Generator) -> Array:
    return HUGE * honest


def outside_sketch(honest: Array, seed: int, rng: np.random.Generator) -> Array:
    """Add noise that the sketch with this seed cannot see."""
    sketcher = Sketcher(seed, len(honest))
    slots = sketcher._slots.astype(int)
    buckets = sketcher.length // len(slots)
    rows = slots % buckets + buckets * np.arange(len(slots))[:, None]
    columns = np.tile(np.arange(len(honest)), len(slots))
    matrix = sparse.csr_array(
        (np.where(slots < buckets, 1.0, -1.0).ravel(), (rows.ravel(), columns))
    )
    noise = _huge_noise(len(honest), rng)
    return honest + noise - lsqr(matrix, matrix @ noise, atol=1e-12, btol=1e-12)[0]


def best_of_many(honest: Array, seed: int, rng: np.random.Generator) -> Array:
    """Of many pairs of spikes, add the pair that some sketches of its own see least."""
    sketchers = [Sketcher(int(rng.integers(1 << 62)), len(honest)) for _ in range(4)]
    slots = np.concatenate([sketcher._slots for sketcher in sketchers])
    firsts = rng.integers(len(honest), size=CANDIDATES)
    best = (-1, 0, 0)
    for first in firsts:
        collisions = (slots == slots[:, [first]]).sum(axis=0)
        collisions[first] = 0
        best = max(best, (collisions.max(), first, collisions.argmax()))
    crafted = honest.copy()
    crafted[[best[1], best[2]]] += HUGE * INTEGER_LENGTH * np.array([1, -1])
    return crafted


def wrap_around(honest: Array, seed: int, rng: np.random.Generator) -> Array:
    """Add 2³¹ to two coordinates. In one bucket they would cancel, whatever their signs."""
    crafted = honest.copy()
    crafted[rng.choice(len(honest), 2, replace=False)] += 2**31
    return crafted


def just_under_check(honest: Array, seed: int, rng: np.random.Generator) -> Array:
    return 1.9 * honest


def pulls_in_one_merge(craft: Craft | None, knows_seed: bool, trial: int) -> list[float]:
    """The attackers' pulls. With no ``craft``, they send a long update in the clear."""
    base, trained = make_adapters(MEMBERS, MODULES, rank=8)
    rng = np.random.default_rng(trial)
    keys = {"defence.rule": "even", "schedule.server_step": 1.0, "schedule.transport": "float32"}
    keys |= {"privacy.hide_updates": craft is not None, "defence.review": False}
    with tempfile.TemporaryDirectory() as scratch:
        federation = ArrayFederation(Path(scratch), base, MEMBERS, keys)
        coordinator = federation.coordinator
        origin = Origin(base, federation.scale, flat=False)
        coordinates = Coordinates(origin.vector)
        seed = coordinator.merge_seed if knows_seed else trial  # or else an earlier round's
        lengths = {}
        for number, (member, adapter) in enumerate(zip(federation.members, trained, strict=True)):
            task = coordinator.ask(member.name)
            step = origin.step_to(adapter)
            values, _ = coordinates.split(step)
            lengths[member.name] = length = float(np.linalg.norm(values)) if craft else step.norm()
            if number >= ATTACKERS:
                update = member.answer(task, None, adapter)
            elif craft is None:
                long_adapter = origin.after(HUGE * step)
                lengths[member.name] = origin.step_to(long_adapter).norm()
                update = task.sign(member.name, member.key, encode(long_adapter))
            else:
                crafted = craft(values.astype(float) * INTEGER_LENGTH / length, seed, rng)
                integers = np.rint(crafted).astype(np.int64).astype(np.int32)
                lengths[member.name] *= np.linalg.norm(integers.astype(float)) / INTEGER_LENGTH
                turn = Turn(run=task.run, round=task.round, base=task.base, size=len(integers))
                assert member.second_server
                payload = mask_integers(
                    integers, length, turn, member.name, member.key, member.second_server
                )
                update = task.sign(member.name, member.key, payload)
            coordinator.receive(member.name, update)
        weights = coordinator.close().record.weights
    if not weights:  # the opened sum was longer than the sketches said, so there was no merge
        return []
    pulls = [weights.get(name, 0) * length for name, length in lengths.items()]
    return [pull / np.median(pulls[ATTACKERS:]) for pull in pulls[:ATTACKERS]]


CASES: list[tuple[str, Craft | None, bool]] = [
    ("In the clear: a long update", None, False),
    ("A long update that claims to be short", understate, False),
    ("Only 1.9 times as long as it claims, which the check allows", just_under_check, False),
    ("Noise that an earlier round's sketch cannot see", outside_sketch, False),
    ("The two spikes that cancel best in four trial sketches", best_of_many, False),
    ("Two values that wrap around", wrap_around, False),
    ("Control: noise that this round's sketch cannot see", outside_sketch, True),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    trials = parser.parse_args().trials
    tune_process()
    rows = []
    for label, craft, knows_seed in CASES:
        merges = [pulls_in_one_merge(craft, knows_seed, trial) for trial in range(trials)]
        pulls = np.array([pull for merge in merges for pull in merge] or [0])
        rows.append([label, f"{pulls.mean():,.2f}", f"{pulls.max():,.2f}", merges.count([])])
    base, _ = make_adapters(0, MODULES, rank=8)
    size = Coordinates(Origin(base, 1, flat=False).vector).size
    publish(
        "hidden-sketches",
        "Hidden updates: a large update with a small sketch",
        METHOD.format(size=size, trials=trials),
        table(["Attackers send", "Mean pull", "Largest", "Merges lost"], rows),
    )


if __name__ == "__main__":
    main()
