"""What an audit is pointed at: a run folder, or a PEFT folder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrobust.adapters.payload import Tensors, decode
from fedrobust.adapters.transport import unpack
from fedrobust.data.reader import Source, read_samples
from fedrobust.data.samples import Sample, fingerprint
from fedrobust.errors import InputError
from fedrobust.ledger.history import History
from fedrobust.ledger.resuming import HASHED
from fedrobust.ledger.store import DATABASE
from fedrobust.settings import validate
from fedrobust.simulation.corpus import load_corpus
from fedrobust.simulation.courses import whole_course
from fedrobust.simulation.scenario import Scenario
from fedrobust.training.settings import LoraSettings, ModelSettings

if TYPE_CHECKING:
    from fedrobust.training.learner import Learner

_MOST_READ = 20_000
_MOST_UPDATES = 16


@dataclass(frozen=True)
class Audited:
    folder: Path
    history: History | None

    @staticmethod
    def at(path: str | os.PathLike[str]) -> "Audited":
        folder = Path(path)
        if (folder / DATABASE).exists():
            return Audited(folder, History.read(folder))
        if not (folder / "adapter_config.json").exists():
            raise InputError(f"{folder} holds neither a run nor a PEFT adapter. Check the path.")
        return Audited(folder, None)

    def load(self, model: str | None) -> "Learner":
        from fedrobust.training.learner import Learner  # transformers takes seconds to import
        from fedrobust.training.lora import read_start

        if self.history is None:
            name = model or read_start(str(self.folder)).base_model
            if not name:
                raise InputError(f"{self.folder} does not name its base model. Give --model.")
            return Learner(ModelSettings(name=name, adapter=str(self.folder)), LoraSettings())
        scenario = self.history.start.scenario
        own = (
            scenario["model"]
            | ({"name": model, "revision": None} if model else {})
            | {"device": "auto"}
        )
        learner = Learner(
            validate(ModelSettings, own, self.folder),
            validate(LoraSettings, scenario["lora"], self.folder),
        )
        if not learner.fits(self.version(self.history.model)):
            raise InputError(
                f"The adapter in {self.folder} does not fit this model. Check --model."
            )
        return learner

    def adapter(self, learner: "Learner") -> Tensors:
        return self.version(self.history.model) if self.history else learner.initial(0)

    def version(self, name: str) -> Tensors:
        assert self.history is not None, "only a run has versions"
        get, frozen = self.history.store.get, self.history.start.frozen
        return (decode(get(frozen)) if frozen else {}) | decode(get(name))

    def rounds(self, since: int = 0) -> Iterator[tuple[int, dict[str, Tensors]]]:
        """The updates of each later merge whose tensors are still stored."""
        history = self.history
        for record in history.rounds[since:] if history else ():
            assert history is not None
            transport, updates = history.start.transport, dict[str, Tensors]()
            for name, sent in record.updates.items():
                base = record.base or sent.base
                if all(history.store.path_of(each).exists() for each in (base, sent.payload)):
                    start = decode(history.store.get(base))
                    own = unpack(transport, start, history.store.get(sent.payload))
                    if all(own[key].shape == start[key].shape for key in start):
                        updates[name] = {**self.version(base), **own}
            if updates:
                yield record.number, updates

    def last_updates(self) -> list[Tensors]:
        since = max(0, len(self.history.rounds) - 1) if self.history else 0
        return [each for _, own in self.rounds(since) for each in own.values()][:_MOST_UPDATES]

    def scenario(self) -> Scenario | None:
        """A simulation's, if this is one."""
        if self.history is None or self.history.roster:
            return None
        return validate(Scenario, self.history.start.scenario, self.folder)

    def rows(self, data: Source | None, **reading: Any) -> list[Sample]:
        """``data``, or else a simulation's test rows, if they can be read as they were."""
        if data is not None:
            return list(islice(read_samples(data, **reading), _MOST_READ))
        if not (self.history and (scenario := self.scenario())):
            return []
        try:
            rows = _test_rows(scenario)
        except InputError:
            return []
        return (
            rows if HASHED + fingerprint(rows) == self.history.start.identity["data.test"] else []
        )


def _test_rows(scenario: Scenario) -> list[Sample]:
    if (course := whole_course(scenario)).environments:
        return course.demonstrated(course.tests())
    return load_corpus(scenario.data, scenario.seed).test
