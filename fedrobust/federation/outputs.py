"""What people take from a run folder."""

from pathlib import Path

from fedrobust import files
from fedrobust.adapters.folder import folder_files
from fedrobust.adapters.payload import decode
from fedrobust.errors import InputError
from fedrobust.ledger.history import History
from fedrobust.ledger.verification import ADAPTER, SUMMARY
from fedrobust.membership.keys import digest


def require_unused(folder: Path) -> None:
    for name in (name for name in (SUMMARY, ADAPTER, "report.html") if (folder / name).exists()):
        raise InputError(
            f"{folder} holds {name} and no ledger, so a run would overwrite it. "
            "Name another folder."
        )


def adapter_hashes(history: History) -> dict[str, str]:
    contents = _adapter_files(history, history.store.get(history.model))
    return {name: digest(content) for name, content in contents.items()}


def write_outputs(history: History) -> None:
    write_adapter(history, history.store.get(history.model), history.store.folder)
    files.write_json(history.store.folder / SUMMARY, history.summary())


def write_adapter(history: History, model: bytes, folder: Path) -> None:
    for name, content in _adapter_files(history, model).items():
        files.write_bytes(folder / ADAPTER / name, content)


def _adapter_files(history: History, model: bytes) -> dict[str, bytes]:
    start, get = history.start, history.store.get
    frozen = decode(get(start.frozen)) if start.frozen else {}
    template = {"chat_template.jinja": start.chat_template.encode()} if start.chat_template else {}
    return folder_files(start.peft_config, frozen | decode(model)) | template
