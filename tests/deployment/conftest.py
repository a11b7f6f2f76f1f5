from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from fedrobust.member import lessons
from fedrobust.runtimes import protocol
from fedrobust.runtimes.node import process, task_loop
from fedrobust.runtimes.node.connection import Delivery
from fedrobust.runtimes.server import process as server
from fedrobust.simulation.scenario.demo_task import demo_task
from tests.deployment.staging import Puppet, local_cluster, quiet

TRAIN, TEST = demo_task()


class Federation:
    """``member-1`` is a real node, and the other member is a puppet. No bytes go over a socket."""

    def __init__(self, cli, tiny, tmp_path, monkeypatch):
        keys = {"members.count": 2, "rounds": 8, "train.steps": 4}
        self.cluster = local_cluster(tiny, tmp_path, **keys)
        self.cli, self.folder = cli, tmp_path
        self.hub, self.member = (self.cluster.folder / name for name in ("coordinator", "member-1"))
        self.runs = []
        """The runs that the node will be served, in turn."""
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(lessons.LessonBuilder, "_count_prompts_to_write", lambda _: 0)
        monkeypatch.setattr(task_loop, "_FIRST_PAUSE_SECONDS", 0)
        monkeypatch.setattr(server, "ServerLoop", self._server_loop)
        monkeypatch.setattr(process, "Connection", self._connection)

    def _server_loop(self, dispatcher, *_):
        self.runs.append(dispatcher.run)
        return SimpleNamespace(run_while=quiet, close=quiet)

    def _connection(self, *_):
        return SimpleNamespace(
            activate=quiet,
            close=quiet,
            heartbeats=lambda on_beat: nullcontext(),
            weighings=lambda after: [],
            pull=lambda: Delivery(1, "task", self.runs[0].task_for("member-1")),
            push=self._push,
        )

    def _push(self, _, reply):
        run = self.runs[0]
        if run.phase == "done":
            self.finished = self.runs.pop(0)
            return
        if protocol.open_reply(reply)[0].problem:
            return
        other = Puppet(self.cluster, "member-2").reply(run.task_for("member-2"))
        run.receive("member-1", run.phase, reply)
        run.receive("member-2", run.phase, other)
        run.advance(0, ())

    def rows(self, name, answers, source=TRAIN):
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(f"{row.to_json()}\n" for row in source if row.answer in answers))
        return path

    def join(self, *options, **keys):
        return self.cli("join", self.member, *options, keys=keys)

    def scores(self, answers):
        data = self.rows("scored", answers, TEST)
        listed = self.cli("versions", self.member, "--data", data, "--json").json["versions"]
        return [version["score"] for version in listed]


@pytest.fixture
def federation(cli, tiny, tmp_path, monkeypatch):
    return Federation(cli, tiny, tmp_path, monkeypatch)
