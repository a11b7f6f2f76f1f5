import json
import shutil
import stat

import pytest

from fedrobust.errors import InputError, RefusedError
from fedrobust.identity import documents, keyring
from fedrobust.identity.documents import read_roster
from fedrobust.identity.roster import Roster

FOUNDERS = ["a", "b", "c", "d"]


@pytest.fixture
def roster(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("host", "e", *FOUNDERS):
        cli("org", "init", name, "--out", name)
    cli("roster", "propose", *(f"{name}/card.json" for name in FOUNDERS), "--coordinator", "host")
    sign(cli, *FOUNDERS)
    return tmp_path / "roster.json"


def sign(cli, *names, file="roster.json"):
    return [cli("roster", "sign", file, "--key", name, "--json") for name in names][-1]


def members(path):
    return list(read_roster(path).latest.keys())


def test_keys_are_private_and_never_overwritten(cli, roster):
    keys = {path: path.read_bytes() for path in roster.parent.glob("a/*.key")}
    assert [stat.S_IMODE(path.stat().st_mode) for path in keys] == [0o600] * 2
    cli("org", "init", "a", "--out", "a", "--nodes", 2)
    assert {path: path.read_bytes() for path in keys} == keys
    assert len(keyring.read_card(roster.parent / "a").nodes) == 2
    card, away = keyring.read_card(roster.parent / "a"), roster.parent / "safe"
    (roster.parent / "a/organisation.key").rename(away)
    assert keyring.initialise(roster.parent / "a", "a", None) == card
    away.rename(roster.parent / "a/organisation.key")
    assert "holds the keys of a" in cli("org", "init", "b", "--out", "a").err
    (roster.parent / "a/organisation.key").chmod(0o644)
    assert "chmod 600" in sign(cli, "a").err


def test_a_change_needs_a_quorum_of_the_version_before(cli, roster):
    cli("roster", "admit", roster, "e")
    cli("roster", "revoke", roster, "d")
    assert "has no vote" in sign(cli, "e").err
    assert sign(cli, "a", "a", "b").json["proposal"]["missing"] == 1
    assert members(roster) == FOUNDERS
    assert sign(cli, "c").json["version"] == 2
    assert members(roster) == ["a", "b", "c", "e"]


def test_a_lost_key_is_replaced_by_the_others_and_then_has_no_vote(cli, roster):
    cli("org", "init", "a", "--out", "new")
    assert "new keys" in cli("roster", "rotate", roster, "new").out
    sign(cli, "b", "c", "d")
    cli("roster", "admit", roster, "e")
    assert (sign(cli, "a").code, sign(cli, "new").code) == (2, 0)


def test_one_key_cannot_join_under_two_names(cli, roster):
    card = keyring.read_card(roster.parent / "a").model_copy(update={"name": "twin"})
    documents.write(roster.parent / "twin.json", card)
    assert "twice" in cli("roster", "admit", roster, "twin.json").err


def test_a_rollback_and_a_fork_are_refused(cli, roster):
    first, fork = read_roster(roster), shutil.copy(roster, roster.with_name("fork.json"))
    for file, name in ((roster, "c"), (fork, "d")):
        cli("roster", "revoke", file, name)
        sign(cli, "a", "b", "c", file=file)
    second = read_roster(roster)
    assert second.versions_after(first) == [second.latest]
    for other in (first, read_roster(fork)):
        with pytest.raises(RefusedError, match="in force"):
            other.versions_after(second)


def test_an_edited_or_self_signed_roster_is_refused(cli, roster):
    cli("roster", "admit", roster, "e")
    proposed, key = read_roster(roster), keyring.read_organisation_key(roster.parent / "e").signer
    forged = proposed.proposal.signed("e", key).signed("a", key).signed("b", key).signed("c", key)
    edited = proposed.latest.model_copy(update={"organisations": forged.organisations})
    for versions in ([proposed.latest, forged], [edited]):
        documents.write(roster, Roster(versions=versions))
        with pytest.raises(InputError, match="valid signatures"):
            read_roster(roster)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_roster_saved_by_another_program_is_the_same(roster, encoding):
    before, text = (
        read_roster(roster),
        json.dumps(json.loads(roster.read_text()), sort_keys=True, indent=4),
    )
    roster.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_roster(roster) == before


def test_a_key_signs_one_roster_for_each_version(cli, roster):
    shutil.copy(roster, "fork.json")
    cli("org", "init", "a", "--out", "new")
    cli("roster", "admit", roster, "e")
    cli("roster", "rotate", "fork.json", "new")
    sign(cli, "b", "c", "d")
    assert "signed another proposal for version 2" in sign(cli, "b", file="fork.json").err
    refused = cli("roster", "sign", "fork.json", "--key", "d", "--replace")
    assert "already in force" in refused.err
    assert read_roster(roster.with_name("fork.json")).proposal.signatures == {}


def test_a_withdrawn_proposal_s_signer_must_say_so(cli, roster):
    cli("roster", "admit", roster, "e")
    sign(cli, "a")
    cli("roster", "revoke", roster, "d")
    assert sign(cli, "a").code == 2
    assert cli("roster", "sign", roster, "--key", "a", "--replace").code == 0
    assert sign(cli, "b", "c").json["version"] == 2
