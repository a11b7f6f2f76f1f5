"""A federation's files, and nodes that a test moves by hand."""

from dataclasses import replace
from pathlib import Path

from fedrobust.deployment import tickets
from fedrobust.deployment.connection import Connection
from fedrobust.deployment.job import load_job
from fedrobust.deployment.member_settings import load_member_file
from fedrobust.deployment.server import open_run
from fedrobust.federation.member import Member
from fedrobust.membership.documents import read_roster
from fedrobust.membership.keyring import read_node_key
from fedrobust.simulation.rehearsal import Stage
from fedrobust.simulation.scenario import load_scenario


def staged(tiny, folder, **keys):
    usual = {"model.name": tiny, "members.count": 4, "train.steps": 1, "data.test_rows": 8}
    return Stage(
        load_scenario(usual | {"data.train_rows": 80, "defence.review": False} | keys),
        folder / "stage",
    )


def quiet(*_, **__):
    pass


def run_of(stage, **keys):
    """The coordinator's side, with no socket."""
    return open_run(load_job(stage.folder / "coordinator/federation.toml", keys), stage.run, quiet)


class Puppet:
    def __init__(self, stage, name, **keys):
        self.settings = load_member_file(stage.folder / name / "member.toml", keys)
        self.key = read_node_key(Path(self.settings.key))
        self.member = Member(name, self.key.signer, self._nudge)
        self.connection = Connection(self.settings, self.key)
        self._coordinator = read_roster(Path(self.settings.roster)).latest.coordinator.key

    def task(self, frame):
        ticket, _, model = tickets.open_task(frame, self._coordinator)
        return ticket.task(model)

    def reply(self, frame, figures=None, **forged):
        update = replace(self.member, **forged).answer(self.task(frame))
        return tickets.reply(tickets.Report(figures=figures), update)

    def pull(self):
        while not (delivery := self.connection.pull()):
            pass
        return delivery

    def answer(self):
        delivery = self.pull()
        self.connection.push(delivery, self.reply(delivery.frame))

    def _nudge(self, task):
        return {
            key: tensor + 1e-3 * self.key.signer.secret[0] for key, tensor in task.start.items()
        }
