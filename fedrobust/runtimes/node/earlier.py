"""Load what a member goes on from: the ``personal/`` of an earlier run, and its remembered rows."""

from pathlib import Path

from fedrobust.ledger.verification import PERSONAL
from fedrobust.lora.folder import module_name
from fedrobust.lora.publishing import match_module_names
from fedrobust.lora.state_dicts import factor_pairs
from fedrobust.member.memory import MEMORY_FILE, Earlier, Memory
from fedrobust.progress import Log
from fedrobust.training.learner import Learner
from fedrobust.training.lora import loaded_adapter, read_start_adapter


def load_earlier(run_folder: Path | None, learner: Learner, log: Log) -> Earlier:
    """Return the adapter and the rows that the member kept in ``run_folder``, if it names one.

    An adapter that is not safe to train further, or does not fit, is left out. The remembered rows
    then teach its skills to a fresh one.
    """
    if run_folder is None:
        return Earlier()
    personal = run_folder / PERSONAL
    memory = Memory.read(run_folder)
    if memory is None:
        log(
            "data",
            f"{run_folder} has no {MEMORY_FILE}, so this run's adapter starts from the base model "
            "and learns none of that run's rows.",
        )
        return Earlier()

    relearning = "so a fresh adapter learns the remembered rows."
    if not memory.adapter_is_own:
        log("data", f"{personal} is the shared adapter, which may hold a backdoor, {relearning}")
        return Earlier(memory=memory)
    stored = read_start_adapter(str(personal))
    modules = [module_name(a_key) for a_key in factor_pairs(learner.factors)]
    is_same_model = stored.config.get("revision") == learner.revision
    if not (is_same_model and learner.fits(match_module_names(stored.tensors, modules))):
        log("data", f"{personal} has another base model or other layers, {relearning}")
        return Earlier(memory=memory)

    log("data", f"Going on from {personal}, and rehearsing what it has learnt.")
    return Earlier(loaded_adapter(learner.factors, stored, learner.settings.lora.scale), memory)
