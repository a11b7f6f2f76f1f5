"""Model cards: the README.md in an adapter's folder, which says how the adapter was trained.

A card has front matter for the Hugging Face Hub, a sentence about the adapter, and a table of
*facts*. Facts are a dict from a row's label to its value. A fact with an empty value gets no row.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedrobust import files
from fedrobust.ledger.records import Choice, Start
from fedrobust.member.choice import explain_choice

CARD = "README.md"

ABOUT_SHARED = "The shared adapter of a federation, trained with fedrobust."
"""The sentence about a run's shared adapter."""
NOT_COVERED_BY_DP = {
    "Training": "",
    "DP-SGD": "does not cover this adapter, which saw its rows with no noise",
}
"""The facts that replace DP-SGD's, for the adapter that a member with a privacy budget keeps."""
IN_A_DEPLOYMENT = ", as the plan asked. A member with a privacy budget takes DP-SGD steps instead"
"""Ends the "Training" fact in a deployment, where only a member knows how it really trained."""

_KEPT_ADAPTERS = {
    "shared": "the federation's shared adapter",
    "tuned": "the federation's shared adapter, tuned further on its own rows",
    "distilled": "an adapter trained from the base model on its rows and the shared one's answers",
    "alone": "an adapter trained from the base model on its own rows alone",
}
"""A description for each value of ``Choice.kept``."""
_CAUTION = "Other members' updates can plant a backdoor, and an adapter can leak its training rows."
_HUB_MODEL_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FRONT_MATTER = re.compile(r"\A---\n.*?\n---\n", re.DOTALL)


def write_card(folder: Path, text: str) -> None:
    """Write the card into ``folder``, unless it has one. People may have added to that card."""
    if not (folder / CARD).exists():
        files.write_bytes(folder / CARD, text.encode(errors="replace"))


def card(config: Mapping[str, Any], about: str, facts: Mapping[str, object]) -> str:
    """The text of an adapter's card, from its PEFT ``config``, a sentence and its facts."""
    base_model = config["base_model_name_or_path"]
    all_facts = {
        "Base model": base_model,
        "Revision": config.get("revision"),
        "LoRA": f"rank {config['r']} on {len(config['target_modules'])} modules",
        **facts,
    }
    rows = [f"| {label} | {_code_span(value)} |" for label, value in all_facts.items() if value]
    table = "\n".join(["| | |", "|---|---|", *rows])
    front_matter = _front_matter("peft", base_model)
    return f"{front_matter}\n# LoRA adapter\n\n{about}\n\n{table}\n\n{_CAUTION}\n"


def merged_card(base_model: str, revision: str, library: str, dtype: str, adapter_card: str) -> str:
    """The card of a base model with an adapter merged in. It ends with the adapter's card."""
    adapter_text = _FRONT_MATTER.sub("", adapter_card).strip()
    if not adapter_text:
        adapter_text = "The adapter had no card to say how it was trained."
    return (
        f"{_front_matter(library, base_model)}\n# Merged model\n\n"
        f"{_code_span(base_model)} at revision {_code_span(revision)}, with a LoRA "
        f"adapter merged into its weights, in {dtype}. The base model's licence applies.\n\n"
        f"{adapter_text}\n"
    )


def run_card(start: Start, summary: Mapping[str, Any], member: str | None = None) -> str:
    """The card of a run's shared adapter, or of the adapter that ``member`` has kept.

    ``start`` is the ledger's first record, and ``summary`` is the content of ``summary.json``.
    """
    facts = _run_facts(start, summary)
    if member is None:
        about = ABOUT_SHARED
        final = summary["final"] or {}
        test_figures = {name: value for name, value in final.items() if name != "epsilon"}
    else:
        result = summary["organisations"][member]
        about = personal_about(member, result["kept"])
        test_figures = result["personal"]
        facts |= choice_facts(Choice.from_entry(result), result["metric"])
        if "privacy" in result:
            facts |= NOT_COVERED_BY_DP
    facts["On test rows"] = _list_figures(test_figures)
    return card(start.peft_config, about, facts)


def _run_facts(start: Start, summary: Mapping[str, Any]) -> dict[str, object]:
    """The facts that all adapters of one run have in common."""
    scenario = start.scenario
    member_count = len(summary["members"])
    attacker_count = sum(member["attacker"] for member in summary["members"])
    attack = f"{scenario['attack']['name']}, by {attacker_count}" if attacker_count else ""
    facts = training_facts(start.run, start.rounds, scenario["train"]) | {
        "Organisations": member_count,
        "Schedule": scenario["schedule"]["mode"],
        "Defence": f"{', then '.join(summary['rules'])}, with f = {summary['f']}",
        "Server step": summary["server_step"],
        "Simulated attack": attack,
        "Seed": str(scenario["seed"]),  # as text, so that a seed of 0 gets its row
    }
    if start.roster:
        facts["Training"] = f"{facts['Training']}{IN_A_DEPLOYMENT}"

    results = summary["organisations"].values()
    budgets = [result["privacy"] for result in results if "privacy" in result]
    if budgets:
        steps = max(budget["steps"] for budget in budgets)
        epsilon = max(budget["epsilon"] for budget in budgets)
        dp_facts = dp_sgd_facts(start.rounds, steps, epsilon, budgets[0]["delta"])
        dp_facts["DP-SGD"] += f" of {len(budgets)} organisation(s)"
        if len(budgets) < member_count:
            dp_facts["Training"] += f". Others: {facts['Training']}"
        facts |= dp_facts
    return facts


def personal_about(member: str, kept: str) -> str:
    """The sentence about the adapter that ``member`` has kept."""
    return f"What {_code_span(member)} kept from a fedrobust federation: {_KEPT_ADAPTERS[kept]}."


def choice_facts(choice: Choice, metric: str) -> dict[str, object]:
    """The facts of how a member chose the adapter that it has kept."""
    return {
        "Choice": explain_choice(choice),
        "Metric": metric,
        "Validation scores": _list_figures(choice.validation),
    }


def training_facts(run: str, rounds: int, train: Mapping[str, Any]) -> dict[str, object]:
    """The facts of ordinary training. ``train`` holds the ``[train]`` settings."""
    rows_per_step = train["batch_size"] * train["accumulation"]
    epochs = train.get("epochs")
    return {
        "Run": run,
        "Training": f"{rounds} rounds of {train['steps']} AdamW steps of {rows_per_step} rows",
        "Epochs": f"{epochs}, for which each member sizes its own steps" if epochs else "",
        "Learning rate": train["learning_rate"],
    }


def dp_sgd_facts(rounds: int, steps: int, epsilon: float, delta: float) -> dict[str, str]:
    """The facts of DP-SGD. They replace those of ordinary training, whose steps it does not use."""
    return {
        "Training": f"{rounds} rounds, with {steps} steps of DP-SGD in all",
        "Epochs": "",
        "Learning rate": "",
        "DP-SGD": f"ε = {epsilon:.3g} at δ = {delta:g} for each row",
    }


def _front_matter(library: str, base_model: str) -> str:
    """The metadata that the Hub reads. It accepts only a Hub name as a base model, and no path."""
    lines = ["---", f"library_name: {library}"]
    if _HUB_MODEL_NAME.fullmatch(base_model):
        lines.append(f"base_model: {json.dumps(base_model)}")
    lines += ["tags: [lora, federated-learning, fedrobust]", "---"]
    return "\n".join(lines) + "\n"


def _list_figures(figures: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in figures.items() if value is not None)


def _code_span(value: object) -> str:
    """Format ``value`` as inline code, so that no Markdown or HTML in it takes effect."""
    return "`" + re.sub(r"[`|\x00-\x1f]", " ", str(value)) + "`"
