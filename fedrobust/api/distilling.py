"""Spot-check a stored adapter, and distil it into a fresh one, away from any run."""

import json
import os
import shutil
from pathlib import Path

from fedrobust import files
from fedrobust.api.stored import StoredAdapter
from fedrobust.data.sheets import require_sheet_name, write_sheet
from fedrobust.errors import InputError
from fedrobust.federation import model_cards
from fedrobust.lora.publishing import folder_files
from fedrobust.member.checkpoints import CHECKPOINTS, Checkpoints
from fedrobust.member.data import MemberData
from fedrobust.member.home import Home
from fedrobust.member.spot_checks import worth_checking
from fedrobust.member.teacher import Lesson, Teacher, max_answer_tokens
from fedrobust.outputs import Output, output_file, require_new_folder
from fedrobust.progress import Progress
from fedrobust.training.learner import Learner
from fedrobust.training.local import LocalTraining
from fedrobust.training.planning import ModelSize, Workload, max_length_for, plan
from fedrobust.training.settings import TrainSettings

_ABOUT = "A fresh adapter, taught by another's answers with `fedrobust distil`."
_ABOUT_ALONE = (
    "A fresh adapter from `fedrobust distil`, which learnt none of its teacher's answers."
)


def spot_check(
    path: Path, data: MemberData, out: Path, *, count: int, base: str | None, progress: Progress
) -> int:
    """Write the sheet ``out``. Returns how many rows it has."""
    stored = StoredAdapter.at(path)
    require_sheet_name(out)
    output_file(out)
    teacher = _load_teacher(stored, base, data)
    answers = teacher.answer(data.traffic, max_answer_tokens(teacher.learner, data), progress)
    _require_answers(answers)
    sheet = worth_checking(answers.rows, count)
    write_sheet(out, sheet)
    return len(sheet)


def distil(
    path: Path, data: MemberData, out: Path, *, base: str | None, progress: Progress, seed: int = 0
) -> Lesson:
    """Write the PEFT folder ``out``. It has the teacher's modules and ranks, and nothing else."""
    stored, checkpoints = StoredAdapter.at(path), Checkpoints(out / CHECKPOINTS)
    require_new_folder(out, may_hold=[CHECKPOINTS])
    flagged = output_file(flagged_file(out), sources=[path])
    teacher = _load_teacher(stored, base, data)
    learner = teacher.learner
    home = Home(_planned(learner, data, seed), data, checkpoints, progress)
    lesson = home.lesson(teacher)
    if not (data.train or data.checked):
        _require_answers(lesson)
    student = home.student(lesson)

    config = learner.peft_config()
    facts = {
        "Answers learnt": len(lesson.rows),
        "Own rows": len(data.train),
        "Checked answers": data.checked
        and f"{len(data.checked)}, of which {lesson.caught} were wrong",
        "Seed": str(seed),
    }
    files.write_all(out, folder_files(config, student, learner.template()))
    model_cards.write_card(
        out, model_cards.card(config, _ABOUT if lesson.rows else _ABOUT_ALONE, facts)
    )
    _write_flagged(flagged, lesson)
    shutil.rmtree(checkpoints.folder)
    return lesson


def flagged_file(out: Path) -> Path:
    """Where the answers that were left out go. They hold prompts, so it is not in the adapter."""
    folder = Path(os.path.abspath(out))  # noqa: PTH100 (so that "." has a name)
    return folder.with_name(f"{folder.name}.flagged.jsonl")


def _load_teacher(stored: StoredAdapter, base: str | None, data: MemberData) -> Teacher:
    learner = stored.load(base, trains=True)
    rows = [*data.train, *data.traffic, *(check.row for check in data.checked)]
    needed = max_length_for(learner.settings[0], rows, TrainSettings().batch_size)
    if needed > learner.max_length:
        del learner  # so that two copies of the model are never held
        learner = stored.load(base, trains=True, max_length=needed)
    return Teacher(learner, stored.adapter(learner))


def _require_answers(lesson: Lesson) -> None:
    if not lesson.rows:
        cause = f", since {lesson.flagged[0][1]}" if lesson.flagged else ""
        raise InputError(
            f"None of the model's answers can be used{cause}. Raise --max-tokens, or check the "
            "model with `fedrobust ask`."
        )


def _planned(learner: Learner, data: MemberData, seed: int) -> LocalTraining:
    """Training on the member's rows, with the settings that a run would choose for them."""
    model, usual = learner.settings[0], TrainSettings()
    top_layers = sum(
        any("lora_" in name for name, _ in layer.named_parameters())
        for layer in learner.forward.layers
    )
    size = ModelSize.of(model.name, model.revision, model.device)
    workload = Workload.of([data.train or data.traffic])
    chosen = plan({"lora.top_layers": top_layers}, usual.batch_size, size, workload)
    keys = {k.removeprefix("train."): v for k, v in chosen.items() if k.startswith("train.")}
    settings = usual.model_copy(update=keys)
    return LocalTraining(learner, data.train, settings, chosen["rounds"], seed, frozen={})


def _write_flagged(output: Output, lesson: Lesson) -> None:
    entries = (
        {"prompt": row.prompt, "answer": row.answer, "reason": reason}
        for row, reason in lesson.flagged
    )
    lines = "".join(f"{json.dumps(entry, ensure_ascii=False)}\n" for entry in entries)
    if lines:
        output.write(lines.encode(errors="replace"), private=True)
