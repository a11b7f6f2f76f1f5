"""A real coordinator, members and second server in one process, with no model and no training."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.common.adapters import Adapter
from fedrobust.aggregation.chain import rule
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.outputs import begin_ledger
from fedrobust.hiding import masks
from fedrobust.hiding.second_server import Request, SecondServer
from fedrobust.identity.signing import Signer
from fedrobust.ledger.records import MemberEntry
from fedrobust.member.carried import Carried
from fedrobust.member.session import MemberSession
from fedrobust.runtimes.job import Job
from fedrobust.settings import with_settings


class ArrayFederation:
    """Begins a run from ``base`` in ``folder``. ``keys`` are those of a federation's file."""

    def __init__(self, folder: Path, base: Adapter, count: int, keys: dict[str, Any]) -> None:
        job = with_settings(Job(), keys, "the benchmark")
        self.scale = job.lora.scale
        self.key = Signer.new()
        self.second_server_bytes = 0
        second_key = masks.new_key()
        self._second_server = SecondServer(second_key, folder / "second-server")

        training: Any = SimpleNamespace(
            learner=SimpleNamespace(settings=(None, job.lora)), settings=job.train
        )
        self.members = [
            MemberSession(
                f"member-{number}",
                Signer.new(),
                training,
                carried=Carried(folder / f"member-{number}"),
                second_server=masks.public_half(second_key) if job.privacy.hide_updates else None,
            )
            for number in range(count)
        ]
        self._keys = {member.name: [member.key.public] for member in self.members}
        history = begin_ledger(
            folder / "run",
            self.key,
            job,
            base,
            frozen={},
            run="benchmark",
            identity={},
            members=[MemberEntry(name=name) for name in self._keys],
            peft_config={},
            chat_template=None,
        )
        self.coordinator = Coordinator(
            history,
            job.schedule,
            rule(job.defence.rule),
            self._keys,
            secret=self.key.sign("secret", ""),
            defence=job.defence,
            ask_second_server=self._ask if job.privacy.hide_updates else None,
        )

    def _ask(self, request: Request) -> bytes:
        answer = self._second_server.answer(request, self._keys)
        self.second_server_bytes += len(request.model_dump_json()) + len(answer)
        return answer
