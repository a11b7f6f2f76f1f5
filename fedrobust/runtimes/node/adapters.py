"""Write a node's two results as PEFT folders: the shared adapter, and the member's personal one.

Each has a model card that says how it was trained.
"""

from collections.abc import Mapping
from pathlib import Path

from fedrobust import files
from fedrobust.federation import model_cards
from fedrobust.ledger.records import Choice
from fedrobust.lora.publishing import folder_files
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.session import MemberSession
from fedrobust.runtimes.protocol import Plan


def write_shared_adapter(folder: Path, member: MemberSession, plan: Plan, adapter: Tensors) -> None:
    _write_adapter(folder, member, plan, adapter, model_cards.ABOUT_SHARED, extra_facts={})


def write_personal_adapter(
    folder: Path,
    member: MemberSession,
    plan: Plan,
    adapter: Tensors,
    choice: Choice,
    *,
    uses_privacy: bool,
) -> None:
    """Write the adapter that the member has chosen.

    If the member ``uses_privacy``, the model card warns that DP does not cover this adapter.
    """
    description = model_cards.personal_about(member.name, choice.kept)
    facts = model_cards.choice_facts(choice, member.data.metric)
    if uses_privacy:
        facts |= model_cards.NOT_COVERED_BY_DP
    _write_adapter(folder, member, plan, adapter, description, facts)


def _write_adapter(
    folder: Path,
    member: MemberSession,
    plan: Plan,
    adapter: Tensors,
    description: str,
    extra_facts: Mapping[str, object],
) -> None:
    learner = member.training.learner
    config = learner.peft_config()
    facts = model_cards.training_facts(plan.run, plan.rounds, plan.train.model_dump())
    facts["Training"] = f"{facts['Training']}{model_cards.IN_A_DEPLOYMENT}"
    if member.dp_training:
        budget = member.dp_training.budget
        steps = sum(spending.steps for spending in budget.spent if spending.run == plan.run)
        facts |= model_cards.dp_sgd_facts(plan.rounds, steps, budget.used, budget.delta)
    model_cards.write_card(folder, model_cards.card(config, description, {**facts, **extra_facts}))

    tensors = {**member.training.frozen, **adapter}
    files.write_all(folder, folder_files(config, tensors, learner.template()))
