"""Month after month, through the commands. The bytes go by hand between a node and a run."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from fedrobust import InputError
from fedrobust.api.stored import StoredAdapter
from fedrobust.data.samples import Sample, fingerprint
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import decode
from fedrobust.member import memory
from fedrobust.member.memory import Memory
from fedrobust.runtimes.node.earlier import load_earlier
from fedrobust.runtimes.run_list import RunList
from fedrobust.training.learner import Learner
from fedrobust.training.settings import LoraSettings, ModelSettings
from tests.deployment.staging import quiet

MAY, JUNE = ("kitchen", "garden"), ("music", "sports")
WEIGHTS = "adapter_model.safetensors"


def test_a_short_second_month_adds_skills_and_forgets_none(federation, cli):
    hub, member = federation.hub, federation.member
    assert "no run to go on from" in cli("serve", hub, "--next").err
    assert cli("serve", hub).code == 0
    assert "has not finished" in cli("serve", hub, "--next").err
    assert federation.join("--data", federation.rows("may", MAY)).code == 0

    # The member is early: the host is still handing out May's adapter.
    federation.runs.append(federation.finished)
    assert cli("serve", hub, "--next", keys={"rounds": 1}).code == 0
    assert federation.join("--next", "--data", federation.folder / "typo.jsonl").code == 2
    assert RunList(member / "member.toml").folders() == [member / "run"]
    ran = federation.join("--next", "--data", federation.rows("june", JUNE))
    assert (ran.code, "has not begun the next run" in ran.err) == (0, True), ran.err

    may, june = (History.read(hub / name) for name in ("run", "run-2"))
    torch.testing.assert_close(
        decode(june.store.get(june.start.model)), decode(may.store.get(may.model))
    )
    (first_on_may, second_on_may), (first_on_june, second_on_june) = map(
        federation.scores, (MAY, JUNE)
    )
    assert second_on_may >= first_on_may - 0.05 > 0.7
    assert (first_on_june, second_on_june > 0.8) == (0, True)

    # The folders now mean June, with June's file and settings.
    assert federation.join("--json").json["run"] == june.start.run
    assert cli("serve", hub, "--json").json["rounds_planned"] == 1
    assert cli("status", member, "--json").json["run"] == june.start.run
    assert cli("verify", hub, "--replay", "--heads", member).code == 0
    assert StoredAdapter.to_serve(member).folder == member / "run-2/personal"
    assert not list((member / "run-2/personal").glob("remembered*"))

    repaired = {"model.adapter": str(hub / "run/adapter")}  # as if June had been rolled back
    assert cli("serve", hub, "--next", keys=repaired).code == 0
    assert History.read(hub / "run-3").start.model == june.start.model

    assert "no version 3" in cli("versions", member, "--use", 3).err
    assert f"To serve: {member / 'run/personal'}" in cli("versions", member, "--use", 1).out
    assert StoredAdapter.to_serve(member).folder == member / "run/personal"
    with RunList(member / "member.toml").opening(None, {}, is_next=True, check_only=True) as july:
        assert (july.after, july.personal_from) == (member / "run-2", member / "run")


def test_a_spent_budget_stops_the_next_run_before_it_begins(federation, cli):
    private = {"privacy.epsilon": 8, "data.screen": False, "defence.keep_best": False}
    assert federation.join("--check", **private).code == 0
    runs = RunList(federation.member / "member.toml")
    with runs.opening(None, {"privacy.epsilon": 8.0}, is_next=False) as may:
        (may.folder / "node.json").write_text("{}")
    spent = {"spent": [{"run": "may", "noise": 0.5, "rate": 1.0, "steps": 16}]}
    (federation.member / "keys/member-1.privacy.json").write_text(json.dumps(spent))

    ran = federation.join("--next", "--check", **{"data.screen": False})
    assert (ran.code, "Earlier runs have spent" in ran.err, runs.latest()) == (2, True, may.folder)
    new_rows = {"data.screen": False, "privacy.account": str(federation.folder / "june.json")}
    assert federation.join("--next", "--check", **new_rows).code == 0
    assert runs.keys_of_latest() == {"privacy.epsilon": 8} | new_rows


@pytest.fixture
def runs(tmp_path):
    """A member that has done one run."""
    (tmp_path / "member.toml").write_text('data.train = "may.csv"')
    (tmp_path / "run").mkdir()
    (tmp_path / "run/node.json").write_text("{}")
    return RunList(tmp_path / "member.toml")


def interrupted(runs, out=None, is_next=False, **keys):
    with pytest.raises(KeyboardInterrupt), runs.opening(out, keys, is_next=is_next) as run:  # noqa: PT012
        run.folder.mkdir(exist_ok=True)
        (run.folder / "node.json").write_text("{}")
        raise KeyboardInterrupt
    return run


def test_a_run_in_a_new_folder_keeps_its_file_until_the_settings_are_edited(runs, tmp_path):
    interrupted(runs, tmp_path / "run2", **{"data.train": "/june.csv"})
    resumed = interrupted(runs)
    assert (resumed.folder.name, resumed.keys) == ("run2", {"data.train": "/june.csv"})
    assert (resumed.after, interrupted(runs, tmp_path / "run").keys) == (None, {})
    runs.settings_file.write_text('data.train = "moved.csv"')
    assert interrupted(runs).keys == {}


def test_next_resumes_a_run_that_is_under_way_and_follows_one_that_has_ended(runs, tmp_path):
    june = {"data.train": "/june.csv"}
    names = [interrupted(runs, is_next=True, **keys).folder.name for keys in (june, june, {})]
    assert names == ["run-2"] * 3
    with runs.opening(None, {}, is_next=False):
        pass
    july = interrupted(runs, is_next=True)
    assert (july.folder.name, july.keys, july.after.name) == ("run-3", june, "run-2")
    # A member that missed the end of July moves on, by naming other rows.
    assert interrupted(runs, is_next=True, **{"data.train": "/august.csv"}).folder.name == "run-4"
    with pytest.raises(InputError, match="holds a run already"):
        interrupted(runs, tmp_path / "run", is_next=True)


def test_every_run_keeps_an_equal_share_of_the_memory_and_newer_answers_win(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_MAX_ROWS", 30)
    remembered = Memory()
    for month, count in enumerate([40, 4000, 40]):
        own = [Sample.of(f"{month} {index}", "old") for index in range(count)]
        remembered = remembered.with_run(own, [], adapter_is_own=True)
    assert [len(rows) for rows in remembered.own] == [10, 10, 10]
    remembered.write(tmp_path)
    assert fingerprint(Memory.read(tmp_path).rows) == fingerprint(remembered.rows)
    assert (tmp_path / memory.MEMORY_FILE).stat().st_mode & 0o077 == 0

    outdated = remembered.own[0][0]
    newer = [outdated.rewritten(answer="new")]
    rows = remembered.superseded_by(newer).rows
    assert (len(rows), outdated in rows) == (29, False)
    assert outdated in remembered.superseded_by([], taught=newer).rows


def test_a_member_never_goes_on_from_an_adapter_that_it_was_sent(federation, cli, tiny):
    cli("serve", federation.hub, keys={"rounds": 1, "train.steps": 1})
    assert federation.join(**{"defence.distil": False}).code == 0
    folder = federation.member / "run"
    sent, kept = (load_file(folder / name / WEIGHTS) for name in ("adapter", "personal"))
    torch.testing.assert_close(kept, sent)

    learner = Learner(ModelSettings(name=tiny), LoraSettings())
    earlier = load_earlier(folder, learner, quiet)
    assert (earlier.adapter, bool(earlier.memory.rows)) == (None, True)
    replace(earlier.memory, adapter_is_own=True).write(folder)
    torch.testing.assert_close(load_earlier(folder, learner, quiet).adapter, kept)
    narrower = Learner(ModelSettings(name=tiny), LoraSettings(rank=4))
    assert load_earlier(folder, narrower, quiet).adapter is None
