"""A run folder's first record, and its outputs: adapters, their model cards, and the summary."""

from pathlib import Path
from typing import Any

from fedrobust import files
from fedrobust.errors import InputError
from fedrobust.federation.model_cards import run_card, write_card
from fedrobust.identity.signing import Signer, digest
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Start
from fedrobust.ledger.verification import ADAPTER, BASELINES, PERSONAL, SUMMARY, folder_name
from fedrobust.lora.publishing import folder_files
from fedrobust.lora.state_dicts import Tensors, decode, encode


def require_unused(folder: Path) -> None:
    outputs = (SUMMARY, ADAPTER, PERSONAL, BASELINES, "report.html")
    for name in (name for name in outputs if (folder / name).exists()):
        raise InputError(
            f"{folder} holds {name} and no ledger, so a run would overwrite it. "
            "Name another folder."
        )


def adapter_hashes(history: History, model: bytes | None = None) -> dict[str, str]:
    """The hash of each file in the PEFT folder of ``model``, or of the latest model."""
    contents = _adapter_files(history, model or history.store.get(history.model))
    return {name: digest(content) for name, content in contents.items()}


def write_outputs(history: History) -> None:
    folder, get, summary = history.store.folder, history.store.get, history.summary()
    write_adapter(history, get(history.model), folder / ADAPTER)
    write_card(folder / ADAPTER, run_card(history.start, summary))
    for name, result in history.finish.organisations.items() if history.finish else ():
        if result.personal:
            own = folder / PERSONAL / folder_name(name)
            if result.personal.model:
                write_adapter(history, get(result.personal.model), own)
            write_card(own, run_card(history.start, summary, name))
    files.write_json(folder / SUMMARY, summary)


def write_adapter(history: History, model: bytes, folder: Path) -> None:
    """Make ``folder`` the PEFT folder of one of the run's models."""
    files.write_all(folder, _adapter_files(history, model))


def _adapter_files(history: History, model: bytes) -> dict[str, bytes]:
    start, get = history.start, history.store.get
    frozen = decode(get(start.frozen)) if start.frozen else {}
    return folder_files(start.peft_config, frozen | decode(model), start.chat_template)


def begin_ledger(
    folder: Path, key: Signer, settings: Any, adapter: Tensors, frozen: Tensors, **fields: Any
) -> History:
    """Store a run's first record. ``settings`` is a scenario or a job, and ``fields`` the rest."""
    objects = [encode(part) for part in (adapter, frozen) if part]
    start = Start(
        coordinator=key.public,
        scenario=settings.model_dump(exclude={"server"}),
        rounds=settings.rounds,
        model=digest(objects[0]),
        frozen=digest(objects[1]) if frozen else None,
        scale=settings.lora.scale,
        transport=settings.schedule.transport,
        damping=settings.schedule.damping,
        **fields,
    )
    return History.begin(folder, start, objects, key)
