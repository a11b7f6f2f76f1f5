"""Find an adapter on disk, in a run folder or a PEFT folder, and load the base model for it.

A run folder can hold two adapters. ``StoredAdapter.at`` gives the shared one, for the commands
that examine it or learn from it. ``StoredAdapter.to_serve`` gives a member's personal one, because
the shared adapter may hold a backdoor. Then ``load`` builds the model, and ``adapter`` reads the
adapter's tensors.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from fedrobust.errors import InputError, quote
from fedrobust.federation.rounds import method_of
from fedrobust.ledger.history import History
from fedrobust.ledger.store import DATABASE
from fedrobust.ledger.verification import ADAPTER, PERSONAL, folder_name
from fedrobust.lora.folder import CONFIG, WEIGHTS, Folder
from fedrobust.lora.publishing import BASE_NOTE
from fedrobust.lora.state_dicts import Tensors, decode, factor_pairs
from fedrobust.member.choice import SHARED
from fedrobust.runtimes.node.store import STATE_FILE
from fedrobust.runtimes.run_list import RunList, has_begun
from fedrobust.settings import validate
from fedrobust.training.revisions import FOLDER_REVISION_PREFIX, revision_of
from fedrobust.training.settings import Hardware, LoraSettings, ModelSettings

if TYPE_CHECKING:
    from fedrobust.training.learner import Learner


class _RecordedSettings(NamedTuple):
    """What a folder records about how its adapter was trained."""

    model: dict[str, Any]
    lora: dict[str, Any]
    peft_config: dict[str, Any]


@dataclass(frozen=True)
class StoredAdapter:
    """A run's latest shared adapter, or the adapter in a PEFT folder."""

    folder: Path
    history: History | None
    """The run's ledger. None for a PEFT folder."""

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        """Open the shared adapter of any run folder, or a PEFT folder."""
        folder = run_folder(Path(path))
        if _has_any(folder, DATABASE):
            return cls(folder, History.read(folder))
        if _has_any(folder, STATE_FILE):  # a node has no ledger, and is sent the adapter at the end
            if not _is_complete(folder / ADAPTER):
                raise InputError(
                    f"{folder} has no shared adapter yet, since its run has not finished. Run "
                    "`fedrobust join` again to finish it."
                )
            return cls(folder / ADAPTER, history=None)
        if _has_any(folder, CONFIG):
            return cls(folder, history=None)
        inner_markers = []
        if os.path.isdir(folder):  # noqa: PTH112
            # An adapter inside the folder, or one of a matrix's runs.
            inner_markers = sorted([*folder.glob(f"*/{CONFIG}"), *folder.glob(f"*/*/{DATABASE}")])
        advice = "Check the path."
        if inner_markers:
            advice = f"Name one, such as {inner_markers[-1].parent}."
        raise InputError(f"{folder} holds neither a run nor a PEFT adapter. {advice}")

    @classmethod
    def to_serve(cls, path: str | os.PathLike[str]) -> Self:
        """Open a member's or a peer's ``personal/`` adapter. Any other folder opens as ``at``.

        The member's own folder means the version that it uses, which by default is the newest.
        """
        runs = _runs_in(Path(path))
        folder = (runs and runs.in_use()) or run_folder(Path(path))
        is_node_folder = _has_any(folder, STATE_FILE) and not _has_any(folder, DATABASE)
        if not is_node_folder:
            stored = cls.at(folder)
            if stored.history:
                _require_useful_by_itself(stored.history)
            if stored.history is None or stored.history.start.peer is None:
                return stored
        if _is_complete(folder / PERSONAL):
            return cls(folder / PERSONAL, history=None)

        command = "join" if is_node_folder else "peer"
        message = (
            f"{folder} has no {PERSONAL}/ yet, which is the adapter for a member to use. Run "
            f"`fedrobust {command}` again to finish it, with defence.keep_best on."
        )
        if _is_complete(folder / ADAPTER):
            message += (
                f" To use the shared adapter, which may hold a backdoor, name {folder / ADAPTER}."
            )
        raise InputError(message)

    def load(self, model: str | None, *, trains: bool = False, **keys: Any) -> "Learner":
        """Load the base model, with LoRA layers that fit this adapter.

        Args:
            model: The base model's name or folder. By default, the recorded model is loaded at its
                recorded revision.
            trains: Whether the model will be trained.
            keys: ``ModelSettings`` to override. The recorded hardware settings are never reused.
        """
        from fedrobust.training.learner import Learner  # transformers takes seconds to import

        model_settings, lora_settings = self.settings(model, trains=trains, **keys)
        learner = Learner(model_settings, lora_settings, trains=trains)
        if self.history:
            learner.use_template(self.history.start.chat_template)
            if not learner.fits(self.version(self.history.model)):
                raise InputError(
                    f"The adapter in {self.folder} does not fit this model. Check --model."
                )
        return learner

    def settings(
        self, model: str | None, *, trains: bool = False, **keys: Any
    ) -> tuple[ModelSettings, LoraSettings]:
        """Return the settings with which ``load``, given these arguments, loads the model."""
        from fedrobust.training.same_base import require_same_base

        recorded = self._recorded_settings(trains=trains)
        name = model or recorded.model["name"]
        if not name:
            raise InputError(f"{self.folder} does not name its base model. Give --model.")
        if model:
            require_same_base(self.folder, recorded.peft_config, model, revision=None)
            revision = None
        else:
            revision = self._revision_to_load(recorded)

        model_keys = {
            key: value for key, value in recorded.model.items() if key not in Hardware.model_fields
        }
        model_keys |= {"name": name, "revision": revision, **keys}
        return (
            validate(ModelSettings, model_keys, self.folder),
            validate(LoraSettings, recorded.lora, self.folder),
        )

    def adapter(self, learner: "Learner") -> Tensors:
        """Return the adapter's tensors. ``learner`` comes from ``load``."""
        return self.version(self.history.model) if self.history else learner.initial(0)

    def as_folder(self) -> Folder:
        """Return the adapter's tensors and their scales, without loading its base model."""
        from fedrobust.training.lora import read_start_adapter

        if self.history is None:
            return read_start_adapter(str(self.folder), trains=False)
        start = self.history.start
        tensors = dict(self.version(self.history.model))
        scale = validate(LoraSettings, start.scenario["lora"], self.folder).scale
        return Folder(start.peft_config, tensors, dict.fromkeys(factor_pairs(tensors), scale))

    def version(self, name: str) -> Tensors:
        """Return the run's model with the hash ``name``, together with any frozen factors."""
        assert self.history is not None, "only a run has versions"
        store = self.history.store
        frozen_name = self.history.start.frozen
        frozen = decode(store.get(frozen_name)) if frozen_name else {}
        return frozen | decode(store.get(name))

    def _recorded_settings(self, *, trains: bool) -> _RecordedSettings:
        from fedrobust.training.lora import read_start_adapter

        if self.history:
            start = self.history.start
            return _RecordedSettings(
                start.scenario["model"], start.scenario["lora"], start.peft_config
            )
        peft_adapter = read_start_adapter(str(self.folder), trains=trains)
        model = {
            "name": peft_adapter.base_model,
            "adapter": str(self.folder),
            "four_bit": _has_any(self.folder, BASE_NOTE),
        }
        return _RecordedSettings(model, lora={}, peft_config=dict(peft_adapter.config))

    def _revision_to_load(self, recorded: _RecordedSettings) -> object:
        """Return the revision to ask the hub for.

        A model in a local folder has no revisions. Its recorded revision is a hash of its weights,
        which is checked here.
        """
        revision = recorded.peft_config.get("revision")
        if not str(revision).startswith(FOLDER_REVISION_PREFIX):
            return revision or recorded.model.get("revision")
        name = recorded.model["name"]
        if not os.path.isdir(name) or revision_of(name, revision=None) != revision:  # noqa: PTH112
            raise InputError(
                f"{self.folder} was trained on the model in {quote(name, 200)}, which has moved or "
                "changed. Name the base model with --model."
            )
        return None


def _require_useful_by_itself(history: History) -> None:
    """Refuse a shared adapter if the run's method gives each member a version of its own."""
    if not history.finish or not method_of(history):
        return
    for name, result in history.finish.organisations.items():
        if (
            result.personal
            and result.personal.kept == SHARED
            and result.personal.model != history.model
        ):
            own_folder = history.store.folder / PERSONAL / folder_name(name)
            raise InputError(
                "Under this run's train.method, each member completes the shared adapter in its "
                f"own way. Name a member's, such as {own_folder}."
            )


def run_folder(path: Path) -> Path:
    """Return the latest run of a folder that ``init`` or ``join`` made, or else ``path``."""
    runs = _runs_in(path)
    if runs is None:
        return path
    begun = [folder for folder in runs.folders() if has_begun(folder)]
    if not begun:
        raise InputError(
            f"{path} has no run in {runs.latest().name}/ yet. If the run was given --out, name "
            "that folder."
        )
    return begun[-1]


def _runs_in(path: Path) -> RunList | None:
    """Return the runs of a host's or a member's folder, unless it is a run or an adapter itself."""
    return None if _has_any(path, DATABASE, STATE_FILE, CONFIG) else RunList.in_folder(path)


def _has_any(folder: Path, *names: str) -> bool:
    """Return whether any of these files is there. ``Path.exists`` would raise on a long name."""
    return any(os.path.exists(folder / name) for name in names)  # noqa: PTH110


def _is_complete(adapter: Path) -> bool:
    return _has_any(adapter, CONFIG) and _has_any(adapter, WEIGHTS)
