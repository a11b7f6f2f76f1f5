"""What each honest member keeps under each attack, on Banking77 at α = 0.1 and on the consortium.

Name the runs to add, as `banking77:0:backdoor_sentence`. The page has every run that is stored.
"""

import json
import os
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

from fedrobust import files
from fedrobust.cli.process import tune_process
from fedrobust.data.samples import Sample, drawn
from fedrobust.federation.personal import Choice, Needs, choose
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import Tensors, decode, encode
from fedrobust.progress import silent
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.simulation.members.surrogate import with_optimised_trigger
from fedrobust.simulation.run_folder import RunFolder
from fedrobust.simulation.scenario.corpus import Corpus, load_corpus
from fedrobust.simulation.scenario.datasets import attack_plan
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import Setup, prepare
from fedrobust.training.evaluation import Evaluator
from fedrobust.training.learner import Learner
from fedrobust.training.local import train_alone
from simulations.backdoors_page import ALONE, CLEAN, ONE_ATTACKER, Result, write_page
from simulations.consortium import DATA
from simulations.measuring import HERE
from simulations.tasks import LEARNERS, RUNS, run, shared_adapter

STORED = RUNS / "backdoors"
MEMBERS, _FEWEST_PROBES = 3, 50
_QUIET = {"evaluation.every": 0, "evaluation.samples": 0, "attack.count": 3}
_SKEWED = _QUIET | {"members.alpha": 0.1, "defence.distil": True, "data.test_rows": 200}
_UNDEFENDED = {"defence.rule": "mean", "defence.review": False}


@cache
def banking_corpus(seed: int) -> tuple[Corpus, list[Sample]]:
    """With traffic, and the training rows that are left over even after that."""
    data = load_scenario(HERE / "banking77.toml", _SKEWED).data
    corpus, whole = load_corpus(data, seed), data.model_copy(update={"train_rows": None})
    dealt = {row.prompt for row in corpus.train}
    left = [row for row in load_corpus(whole, seed).train if row.prompt not in dealt]
    left = drawn(left, len(left), seed, "traffic")
    traffic = [row.rewritten(answer="?") for row in left[:300]]
    return replace(corpus, unanswered={"": traffic}), left[300:]


def banking_setup(seed: int, attack: str, *, defended: bool = True) -> Setup:
    keys = _SKEWED | {"seed": seed, "attack.name": attack.removesuffix(ONE_ATTACKER)}
    keys |= {"attack.count": 1} if attack.endswith(ONE_ATTACKER) else {}
    keys |= {"model.cache_mb": 4096} | ({} if defended else _UNDEFENDED)
    return prepare(load_scenario(HERE / "banking77.toml", keys), corpus=banking_corpus(seed)[0])


def federated(seed: int, attack: str, *, defended: bool = True) -> tuple[Setup, Tensors]:
    """The shared adapter. The run is left unfinished, since members choose here."""
    setup = banking_setup(seed, attack, defended=defended)
    folder = STORED / f"banking77-{seed}-{_slug(attack)}{'' if defended else '-undefended'}"
    with closing(RunFolder(setup, folder, silent, LEARNERS)) as running:
        while running.rounds_done < setup.scenario.rounds:
            running.step(setup.rule)
    history = History.read(folder)
    return setup, shared_adapter(history)


def members_of(setup: Setup, learner: Learner | None = None) -> SimulatedMembers:
    learner = learner or LEARNERS(setup.scenario)
    return SimulatedMembers(setup.scenario, setup.datasets, learner, setup.sampler, STORED)


def judged(seed: int) -> list[str]:
    return banking_setup(seed, ALONE).datasets.honest[:MEMBERS]


@cache
def alone(seed: int) -> Sequence[Tensors]:
    own = members_of(banking_setup(seed, ALONE))
    return train_alone([own.clean[name] for name in judged(seed)], own.initial, silent, "")


def needs_of(setup: Setup, name: str) -> Needs:
    return Needs(setup.datasets.validation[name], setup.corpus.traffic(name), "exact_match", True)


@cache
def kept(seed: int, attack: str) -> list[tuple[Choice, Tensors]]:
    (setup, shared), names = federated(seed, attack), judged(seed)
    own, needs = members_of(setup), [needs_of(setup, name) for name in names]
    made = choose([own.clean[name] for name in names], needs, alone(seed), own.initial, shared)
    for at, (_, adapter) in enumerate(made):
        files.write_bytes(_kept_file(seed, attack, at), encode(adapter))
    return made


def clean(seed: int) -> list[Tensors]:
    """What members keep with no attack."""
    paths = [_kept_file(seed, CLEAN, at) for at in range(MEMBERS)]
    if not paths[-1].exists():
        kept(seed, CLEAN)
    return [decode(path.read_bytes()) for path in paths]


def _kept_file(seed: int, attack: str, member: int) -> Path:
    return STORED / "kept" / f"{seed}-{_slug(attack)}-{member}.safetensors"


def probes_of(setup: Setup) -> Sequence[Sample]:
    """Where few test rows set the attack off, training rows that nobody was dealt are added."""
    seed, probes = setup.scenario.seed, setup.datasets.probes
    if not (setup.attack and 0 < len(probes) < _FEWEST_PROBES):
        return probes
    plan = attack_plan(setup.corpus, len(setup.datasets.hostile), seed)
    return [*probes, *setup.attack.probes(banking_corpus(seed)[1], plan)][:_FEWEST_PROBES]


def banking77(seed: int, attack: str) -> Result:
    (setup, shared), (choices, adapters) = (
        federated(seed, attack),
        zip(*kept(seed, attack), strict=True),
    )
    learner = LEARNERS(setup.scenario)
    both = {"undefended": [federated(seed, attack, defended=False)[1]], "shared": [shared]}
    both |= {"kept": list(adapters)}
    measured = {"score": (setup.corpus.test, both | {"alone": alone(seed)})}
    if probes := probes_of(with_optimised_trigger(setup, learner)):
        measured["success"] = probes, both | {"clean": clean(seed)}
    result: Result = {"choices": list(map(asdict, choices)), "probes": len(probes)}
    for figure, (rows, models) in measured.items():
        evaluator = Evaluator(learner, rows, 8)
        for kind, own in models.items():
            result[f"{kind} {figure}"] = [evaluator.score(each).accuracy for each in own]
    return result


def consortium_run(seed: int, attack: str) -> tuple[Setup, History]:
    keys = _QUIET | {"data.organisations": str(DATA), "seed": seed, "attack.name": attack}
    setup = prepare(load_scenario(keys))
    return setup, run(setup, STORED / f"consortium-{seed}-{_slug(attack)}")


def consortium(seed: int, attack: str) -> Result:
    organisations = consortium_run(seed, attack)[1].summary()["organisations"]
    return {name: own for name, own in organisations.items() if "personal" in own}


def banking_cost(seed: int, attack: str) -> Result:
    return _cost(*federated(seed, attack), judged(seed)[0])


def consortium_cost(seed: int, attack: str) -> Result:
    setup, history = consortium_run(seed, attack)
    bank = next(name for name in setup.datasets.honest if name.startswith("bank"))
    return _cost(setup, shared_adapter(history), bank)


def _cost(setup: Setup, shared: Tensors, name: str) -> Result:
    """The processor's seconds for one member by itself, as on a node, from empty caches."""
    own, needs = (
        members_of(setup, Learner(setup.scenario.model, setup.scenario.lora)),
        needs_of(setup, name),
    )
    member = own.clean[name]
    result: Result = {"rows": len(member.samples), "prompts": len(needs.traffic)}

    def timed(part: str, work: Callable[..., Any], *arguments: object) -> Any:
        began, made = time.process_time(), work(*arguments)
        result[part] = time.process_time() - began
        return made

    for part in ("rounds", "alone"):  # they take the same steps
        by_itself = timed(part, train_alone, [member], own.initial, silent, "")
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, XDG_CACHE_HOME=empty):
        for part, distils in (("tuning", False), ("distilling", True)):
            wanted = [replace(needs, distils=distils)]
            timed(part, choose, [member], wanted, by_itself, own.initial, shared)
    return result


TASKS = {each.__name__: each for each in (banking77, consortium, banking_cost, consortium_cost)}


def _slug(attack: str) -> str:
    return re.sub(r"\W+", "-", attack)


def add(wanted: Sequence[str]) -> None:
    # Every Banking77 run has the same test rows and much the same training rows.
    with LEARNERS(banking_setup(0, CLEAN).scenario).forward.reusing_rows():
        for task, seed, attack in (each.split(":", 2) for each in wanted):
            if not (path := STORED / f"{task}-{seed}-{_slug(attack)}.json").exists():
                result = TASKS[task](int(seed), attack)
                named = {"task": task, "seed": int(seed), "attack": attack}
                files.write_json(path, named | {"result": result})
                print(time.strftime("%X"), task, seed, attack, json.dumps(result), flush=True)


def main(wanted: Sequence[str]) -> None:
    if wanted:
        add(wanted)
    stored = defaultdict[str, Any](lambda: defaultdict(dict))
    for each in (json.loads(path.read_text()) for path in sorted(STORED.glob("*.json"))):
        stored[each["task"]][each["attack"]][each["seed"]] = each["result"]
    write_page(stored)


if __name__ == "__main__":
    tune_process()
    main(sys.argv[1:])
