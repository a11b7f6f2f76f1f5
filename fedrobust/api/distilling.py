"""The work of ``fedrobust spot-check`` and ``fedrobust distil``, on any stored adapter.

A member does the same work by itself after a run (see ``member/home.py``). These functions need no
run: they take the teacher from a run folder or a PEFT folder, and plan the training themselves.
"""

import gc
import json
import os
import shutil
from pathlib import Path
from typing import Any

from fedrobust import files
from fedrobust.api.stored import StoredAdapter
from fedrobust.data.sheets import require_sheet_name, write_sheet
from fedrobust.errors import InputError
from fedrobust.federation import model_cards
from fedrobust.lora.publishing import folder_files
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.checkpoints import CHECKPOINTS, Checkpoints
from fedrobust.member.data import MemberData
from fedrobust.member.home import Home
from fedrobust.member.spot_checks import choose_rows_to_check
from fedrobust.member.teacher import Lesson, Teacher, max_answer_tokens
from fedrobust.outputs import Output, output_file, require_new_folder
from fedrobust.progress import Progress
from fedrobust.settings import validate
from fedrobust.training.learner import Learner, LearnerSettings
from fedrobust.training.local import LocalTraining
from fedrobust.training.planning import ModelSize, Workload, max_length_for, plan
from fedrobust.training.settings import LoraSettings, ModelSettings, TrainSettings

_ABOUT_STUDENT = "A fresh adapter, taught by another's answers with `fedrobust distil`."
_ABOUT_ALONE = (
    "A fresh adapter from `fedrobust distil`, which learnt none of its teacher's answers."
)


def spot_check(
    path: Path, data: MemberData, out: Path, *, count: int, base: str | None, progress: Progress
) -> int:
    """Write a sheet of an adapter's answers, for a person to correct. Returns its number of rows.

    Args:
        path: The adapter's run folder or PEFT folder.
        data: Holds the prompts to answer, as its traffic.
        out: The sheet to write.
        count: The most answers to put in the sheet.
        base: The base model, if it is not the one that the adapter names.
        progress: Is told of each stage.
    """
    stored = StoredAdapter.at(path)
    require_sheet_name(out)
    output_file(out)  # refuses a bad path before the slow work begins
    teacher = _load_teacher(stored, base, data)
    answers = teacher.answer(data.traffic, max_answer_tokens(teacher.learner, data), progress)
    _require_answers(answers)
    sheet_rows = choose_rows_to_check(answers.rows, count)
    write_sheet(out, sheet_rows)
    return len(sheet_rows)


def distil(
    path: Path,
    data: MemberData,
    out: Path,
    *,
    base: str | None,
    progress: Progress,
    seed: int = 0,
    student_base: str | None = None,
) -> Lesson:
    """Train a fresh adapter on a stored adapter's answers. Returns the lesson that it has learnt.

    The new adapter has the teacher's modules and ranks, and none of its weights. If this is
    interrupted, the same call goes on from the checkpoints in ``out``.

    Args:
        path: The teacher's run folder or PEFT folder.
        data: The prompts to ask, and any training rows and checked answers to learn too.
        out: The new PEFT folder to write.
        base: The base model, if it is not the one that the teacher names.
        progress: Is told of each stage.
        seed: Seeds the first weights and the batches.
        student_base: Another base model to train the student on. The student then gets the layers
            and the rank that a run would choose.
    """
    stored = StoredAdapter.at(path)
    require_new_folder(out, may_hold=[CHECKPOINTS])
    flagged_output = output_file(flagged_file(out), sources=[path])

    new_base = None
    if student_base is not None:  # settled now, so that a wrong name is refused before slow work
        new_base = _settings_on_new_base(student_base, stored.settings(base, trains=True)[0], data)
    checkpoints = Checkpoints(out / CHECKPOINTS)

    def home_on(learner: Learner) -> Home:
        return Home(_plan_training(learner, data, seed), data, checkpoints, progress)

    teacher = _load_teacher(stored, base, data)
    home = home_on(teacher.learner)
    lesson = home.lesson(teacher)
    if not data.train and not data.checked:  # the lesson is all that there is to learn
        _require_answers(lesson)
    if new_base:
        # The lesson is only text, so the two base models need never be in memory together.
        del teacher, home
        gc.collect()
        home = home_on(Learner(*new_base))
    student = home.student(lesson)

    _write_student(out, student, home.training.learner, lesson, data, seed)
    _write_flagged(flagged_output, lesson)
    shutil.rmtree(checkpoints.folder)
    return lesson


def flagged_file(out: Path) -> Path:
    """The file for the answers that were left out. It holds prompts, so it lies outside ``out``."""
    folder = Path(os.path.abspath(out))  # noqa: PTH100 (so that "." has a name)
    return folder.with_name(f"{folder.name}.flagged.jsonl")


def _load_teacher(stored: StoredAdapter, base: str | None, data: MemberData) -> Teacher:
    """Load the adapter's model, with a ``max_length`` that suits the member's rows."""
    model_settings, _ = stored.settings(base, trains=True)
    max_length = max(_needed_length(model_settings, data), model_settings.max_length)
    learner = stored.load(base, trains=True, max_length=max_length)
    return Teacher(learner, stored.adapter(learner))


def _settings_on_new_base(name: str, teacher: ModelSettings, data: MemberData) -> LearnerSettings:
    """The settings of a student on the base model ``name``. It is in 4 bits if its teacher is."""
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        name = str(Path(name).absolute())  # the adapter records it, to be used from any folder
    model = validate(ModelSettings, {"name": name, "four_bit": teacher.four_bit}, "--student-base")
    model = model.model_copy(update={"max_length": _needed_length(model, data)})
    top_layers = _plan(model, data, given={})["lora.top_layers"]
    return LearnerSettings(model, LoraSettings(top_layers=top_layers))


def _needed_length(model: ModelSettings, data: MemberData) -> int:
    rows = [*data.train, *data.traffic, *(check.row for check in data.checked)]
    return max_length_for(model, rows, TrainSettings().batch_size)


def _require_answers(lesson: Lesson) -> None:
    if lesson.rows:
        return
    cause = ""
    if lesson.flagged:
        _, first_reason = lesson.flagged[0]
        cause = f", since {first_reason}"
    raise InputError(
        f"None of the model's answers can be used{cause}. Raise --max-tokens, or check the "
        "model with `fedrobust ask`."
    )


def _plan_training(learner: Learner, data: MemberData, seed: int) -> LocalTraining:
    """Plan training on the member's rows, with the settings that a run would choose for them."""
    given = {"lora.top_layers": _count_adapted_layers(learner)}
    planned = _plan(learner.settings.model, data, given)
    train_changes = {
        key.removeprefix("train."): value
        for key, value in planned.items()
        if key.startswith("train.")
    }
    settings = TrainSettings().model_copy(update=train_changes)
    return LocalTraining(learner, data.train, settings, planned["rounds"], seed, frozen={})


def _plan(model: ModelSettings, data: MemberData, given: dict[str, Any]) -> dict[str, Any]:
    size = ModelSize.of(model.name, model.revision, model.device)
    workload = Workload.of([data.train or data.traffic])
    return plan(given, TrainSettings().batch_size, size, workload)


def _count_adapted_layers(learner: Learner) -> int:
    count = 0
    for layer in learner.forward.layers:
        if any("lora_" in name for name, _ in layer.named_parameters()):
            count += 1
    return count


def _write_student(
    out: Path, student: Tensors, learner: Learner, lesson: Lesson, data: MemberData, seed: int
) -> None:
    """Write the student's PEFT folder, with its model card."""
    config = learner.peft_config()
    files.write_all(out, folder_files(config, student, learner.template()))

    facts: dict[str, object] = {"Answers learnt": len(lesson.rows), "Own rows": len(data.train)}
    if data.checked:
        facts["Checked answers"] = f"{len(data.checked)}, of which {lesson.caught} were wrong"
    facts["Seed"] = str(seed)
    about = _ABOUT_STUDENT if lesson.rows else _ABOUT_ALONE
    model_cards.write_card(out, model_cards.card(config, about, facts))


def _write_flagged(output: Output, lesson: Lesson) -> None:
    """Write a line of JSON for each flagged answer. If there are none, no file is written."""
    if not lesson.flagged:
        return
    lines = []
    for row, reason in lesson.flagged:
        entry = {"prompt": row.prompt, "answer": row.answer, "reason": reason}
        lines.append(json.dumps(entry, ensure_ascii=False) + "\n")
    output.write("".join(lines).encode(errors="replace"), private=True)
