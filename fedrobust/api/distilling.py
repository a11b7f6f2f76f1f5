"""Distil a stored adapter into a fresh one, away from any run."""

import os
from collections.abc import Sequence
from pathlib import Path

from fedrobust import files
from fedrobust.api.stored import StoredAdapter
from fedrobust.data.chat.template import FALLBACK_TEMPLATE
from fedrobust.data.samples import Sample
from fedrobust.defences import distillation
from fedrobust.defences.screening.allow_list import AllowList
from fedrobust.errors import InputError
from fedrobust.federation import model_cards
from fedrobust.lora.publishing import folder_files
from fedrobust.progress import Progress
from fedrobust.training.evaluation import answer_room
from fedrobust.training.learner import Learner
from fedrobust.training.local import LocalTraining, train_alone
from fedrobust.training.lora import fresh_adapter
from fedrobust.training.planning import ModelSize, Workload, plan
from fedrobust.training.settings import TrainSettings

_USUAL_ROOM = 256
_ABOUT = "A fresh adapter, taught by another's answers with `fedrobust distil`."


def distil(
    path: Path,
    prompts: Sequence[Sample],
    rows: Sequence[Sample],
    out: Path,
    *,
    base: str | None,
    room: int | None,
    allowed: AllowList,
    seed: int,
    progress: Progress,
) -> distillation.Answers:
    """Write the PEFT folder ``out``. It has the teacher's modules and ranks, and nothing else."""
    stored = StoredAdapter.at(path)
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Name a new one.")
    learner = stored.load(base)
    room = room or (answer_room(learner, rows) if rows else _USUAL_ROOM)
    teacher = distillation.Teacher(learner, stored.adapter(learner), progress)
    start, config = fresh_adapter(learner.factors, seed), learner.peft_config()
    with learner.forward.reusing_rows():
        answers = teacher.answers(prompts, room, allowed)
        if rows:
            alone = _planned(learner, rows, rows, seed)
            (own,) = train_alone([alone], start, progress, "Training alone")
            answers = distillation.without_foreign(learner, answers, own, rows)
        if not answers.rows:
            raise InputError(
                f"No answer is left to learn from, since {answers.flagged[0][1]}. Raise "
                "--max-tokens, or check the model with `fedrobust ask`."
            )
        member = _planned(learner, rows, [*rows, *answers.rows], seed)
        student = distillation.distilled(member, start, answers, progress)
    template = FALLBACK_TEMPLATE if learner.encoder.chat.fallback else None
    facts = {"Answers learnt": len(answers.rows), "Own rows": len(rows), "Seed": str(seed)}
    files.write_all(out, folder_files(config, student, template))
    model_cards.write_card(out, model_cards.card(config, _ABOUT, facts))
    return answers


def _planned(
    learner: Learner, rows: Sequence[Sample], work: Sequence[Sample], seed: int
) -> LocalTraining:
    """Training on ``rows``, with the settings that a run would choose for ``work``."""
    model, usual = learner.settings[0], TrainSettings()
    top = sum(
        any("lora_" in n for n, _ in each.named_parameters()) for each in learner.forward.layers
    )
    size = ModelSize.of(model.name, model.revision, model.device)
    chosen = plan({"lora.top_layers": top}, usual.batch_size, size, Workload.of([work]))
    keys = {k.removeprefix("train."): v for k, v in chosen.items() if k.startswith("train.")}
    return LocalTraining(learner, rows, usual.model_copy(update=keys), chosen["rounds"], seed, {})
