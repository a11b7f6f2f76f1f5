"""Ways to distil: hard answers beside soft targets, a confidence filter and augmented prompts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from unittest import mock

import torch
from torch import Tensor

from fedrobust import Predictions, seeds
from fedrobust.cli.process import tune_process
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.defences import distillation
from fedrobust.defences.screening.allow_list import AllowList
from fedrobust.lora.state_dicts import Tensors
from fedrobust.simulation.scenario.datasets import attack_plan
from fedrobust.training.evaluation import Evaluator, answer_room, token_losses
from fedrobust.training.learner import Learner
from fedrobust.training.objectives import sft
from simulations.backdoors import banking_corpus, federated, members_of
from simulations.measuring import publish, table

SEED, MEMBERS, ATTACK = 100, 3, "backdoor_sentence"

METHOD = f"""\
The [Banking77 task](backdoors.md) under `{ATTACK}`, with seed {SEED}, which no other page uses.
Figures are means over {MEMBERS} honest members, on 200 training rows that nobody was dealt. Soft
targets are the teacher's 20 likeliest tokens. The filter keeps answers that the teacher gives a
chance of over a half. Augmenting adds a copy of each prompt with a fifth of its words dropped,
which the teacher answers too.
These students have the federation's learning rate and cool-down, and no rows with stray text."""


@dataclass
class SoftTargets:
    """An objective that follows the teacher's chances on the rows that it has answered."""

    chances: dict[Tokens, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @torch.no_grad()
    def read(self, learner: Learner, teacher: Tensors, samples: Sequence[Sample]) -> None:
        learner.load_adapter(teacher)
        for group in learner.forward.groups([row for s in samples for row in learner.windows(s)]):
            parts = learner.forward(group)[0].split([len(row.trained) for row in group])
            self.chances |= {
                r: own.softmax(1).topk(20) for r, own in zip(group, parts, strict=True)
            }

    def __call__(self, predictions: Predictions) -> Tensor:
        lengths = [len(row.trained) for row in predictions.rows]
        parts = (each.split(lengths) for each in (predictions.logits, predictions.log_probs))
        losses = []
        for row, logits, hard in zip(predictions.rows, *parts, strict=True):
            chances, ids = self.chances.get(row, (None, None))
            soft = None if ids is None else (chances * logits.log_softmax(1).gather(1, ids)).sum(1)
            losses.append(-hard if soft is None else -soft)
        return torch.cat(losses)


def with_words_dropped(prompts: Sequence[Sample]) -> Iterator[Sample]:
    rng = seeds.generator("augmenting")
    for row in prompts:
        words = [word for word in row.prompt.split() if rng.random() > 0.2]
        yield row.rewritten(prompt=" ".join(words) or row.prompt)


def main() -> None:
    setup, teacher = federated(SEED, ATTACK)
    own, rows = members_of(setup), banking_corpus(SEED)[1][:200]
    learner, traffic = own.learner, setup.corpus.traffic("")
    plan = attack_plan(setup.corpus, 3, SEED)
    tests = [Evaluator(learner, each, 8) for each in (rows, setup.attack.probes(rows, plan))]
    room = answer_room(learner, rows)
    with mock.patch.object(distillation, "_MOST_DOUBTED", 0):
        hard, more = (
            distillation.Teacher(learner, teacher).answers(prompts, room, AllowList())
            for prompts in (traffic, list(with_words_dropped(traffic)))
        )
    (soft := SoftTargets()).read(learner, teacher, hard.rows)
    losses = zip(hard.rows, token_losses(learner, teacher, hard.rows), strict=True)
    sure = [row for row, (_, loss) in losses if loss.sum() < math.log(2)]
    ways = {
        "Hard answers": (hard.rows, sft),
        "Soft targets": (hard.rows, soft),
        "A confidence filter": (sure, sft),
        "Augmented prompts": (hard.rows + more.rows, sft),
    }
    lines = [["The shared adapter", "", *(f"{t.score(teacher).accuracy:.3f}" for t in tests)]]
    for name, (answers, objective) in ways.items():
        taught = replace(hard, rows=answers)
        with (
            mock.patch("fedrobust.training.gradients.objective_for", lambda *_, o=objective: o),
            mock.patch.object(distillation, "_STEADY_RATE", math.inf),
            mock.patch.object(distillation, "distracted", return_value=()),
        ):
            members = (own.clean[each] for each in setup.datasets.honest[:MEMBERS])
            students = [distillation.distilled(each, own.initial, taught) for each in members]
        figures = (f"{fmean(t.score(each).accuracy for each in students):.3f}" for t in tests)
        lines.append([name, len(answers), *figures])
        print(lines[-1], flush=True)
    header = ["", "Answers", "Accuracy", "Backdoor success"]
    publish("distillation", "Ways to distil", METHOD, table(header, lines))


if __name__ == "__main__":
    tune_process()
    main()
