"""A member's fresh adapter gets the shared one's skills, and not its backdoor."""

import json
from statistics import fmean

import numpy as np
import pytest

import fedrobust
from fedrobust.data.samples import Sample
from fedrobust.member.prompts import write_prompts
from fedrobust.member.spot_checks import choose_rows_to_check
from fedrobust.member.teacher import Teacher
from fedrobust.progress import silent
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.training.learner import Learner
from fedrobust.training.settings import LoraSettings, ModelSettings
from tests.training.test_learner import learner_of

TRAIN, TEST = demo_task()


def lines(path, rows, *, answered=True):
    plain = ({"prompt": r.prompt} | ({"response": r.answer} if answered else {}) for r in rows)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in plain))
    return str(path)


@pytest.fixture(autouse=True, scope="module")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    return lines(tmp_path_factory.mktemp("traffic") / "asked.jsonl", TRAIN[::3], answered=False)


@pytest.fixture(scope="module")
def run(tiny, traffic, tmp_path_factory):
    keys = {"model.name": tiny, "members.count": 5, "members.alpha": 0.1, "data.test_rows": 60}
    keys |= {"data.unanswered": traffic, "evaluation.every": 0, "evaluation.samples": 0}
    keys |= {"train.steps": 6, "rounds": 8, "attack.count": 2, "defence.rule": "even"}
    attack = 'backdoor_search(trigger="qqq zzz", share=0.3)'
    return fedrobust.simulate(keys, tmp_path_factory.mktemp("run"), attack=attack)


@pytest.mark.slow
def test_members_with_traffic_keep_the_skills_and_not_the_backdoor(run, cli):
    kept = [own for own in run.summary["organisations"].values() if "personal" in own]

    def mean(kind, key):
        return fmean(own[kind][key] for own in kept)

    assert {own["kept"] for own in kept} <= {"distilled", "alone"}
    assert mean("shared", "attack_success") > mean("personal", "attack_success") + 0.4
    assert mean("personal", "score") > mean("alone", "score") + 0.1
    assert cli("verify", run.folder).code == 0


@pytest.mark.slow
def test_the_command_writes_a_fresh_adapter_and_overwrites_nothing(run, traffic, cli, tmp_path):
    own, test = lines(tmp_path / "own.jsonl", TRAIN[:20]), lines(tmp_path / "t.jsonl", TEST[:60])
    arguments = ["distil", run.folder / "adapter", "--prompts", traffic, "--out", tmp_path / "new"]
    assert cli(*arguments, "--data", own, "--json").json["answered"] > 100
    taught, teacher = (
        cli("evaluate", each, "--data", test, "--json").json["score"]
        for each in (tmp_path / "new", run.folder)
    )
    assert taught > teacher - 0.15 > 0.3
    assert "not an empty folder" in cli(*arguments).err


def test_a_member_whose_teacher_is_ruined_keeps_what_it_trained_alone(quick, traffic):
    keys = quick | {"data.unanswered": traffic, "defence.rule": "mean", "data.train_rows": 200}
    summary = fedrobust.simulate(keys, attack="noise(strength=1e4)").summary
    honest = [own for own in summary["organisations"].values() if "kept" in own]
    assert [own["personal"] for own in honest] == [own["alone"] for own in honest] != []
    assert all(own["teacher_ruined"] for own in honest)


def test_answers_that_do_not_end_are_left_out(tiny):
    learner = learner_of(tiny)
    lesson = Teacher(learner, learner.initial(0)).answer(TEST[:8], 1, silent)
    assert (lesson.rows, lesson.reasons) == ([], {"it is empty, or it did not end": 8})


@pytest.mark.slow
def test_a_real_base_model_writes_new_prompts_with_the_same_instruction():
    learner = Learner(ModelSettings(), LoraSettings(top_layers=1))
    examples = [row.rewritten(prompt=f"Which department?\n{row.prompt}") for row in TRAIN[:20]]
    written = write_prompts(learner, examples, [], 12, np.random.default_rng(0))
    assert len({row.prompt for row in written} - {row.prompt for row in examples}) >= 6
    assert all(row.prompt.startswith("Which department?\n") for row in written)


def test_a_sheet_has_a_row_of_each_kind_however_rare():
    common = [Sample.of(f"Where is my card number {n}?", "arrival") for n in range(95)]
    rare = [Sample.of(f"Please close account {n}", "terminate") for n in range(5)]
    sheet = choose_rows_to_check([*common, *rare], 5)
    assert (len({row.prompt for row in sheet}), len({row.answer for row in sheet})) == (5, 2)


def test_an_interrupted_distil_says_how_to_go_on(traffic, cli, tmp_path, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("fedrobust.api.distilling.distil", interrupted)
    ran = cli("distil", tmp_path / "teacher", "--prompts", traffic, "--out", tmp_path / "new")
    assert ran.code == 130
    assert "Run the same command again" in ran.err
