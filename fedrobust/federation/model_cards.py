"""Model cards: a README that says how an adapter was trained."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedrobust import files
from fedrobust.ledger.records import Choice, Start
from fedrobust.member.choice import explanation

CARD = "README.md"

SHARED = "The shared adapter of a federation, trained with fedrobust."
CANDIDATES = {
    "shared": "the federation's shared adapter",
    "tuned": "the federation's shared adapter, tuned further on its own rows",
    "distilled": "an adapter trained from the base model on its rows and the shared one's answers",
    "alone": "an adapter trained from the base model on its own rows alone",
}
NOT_PRIVATE = {
    "Training": "",
    "DP-SGD": "does not cover this adapter, which saw its rows with no noise",
}
IN_A_DEPLOYMENT = ", as the plan asked. A member with a privacy budget takes DP-SGD steps instead"
_CAUTION = "Other members' updates can plant a backdoor, and an adapter can leak its training rows."


def write_card(folder: Path, text: str) -> None:
    """People add to a card, so one that is there is left alone."""
    if not (folder / CARD).exists():
        files.write_bytes(folder / CARD, text.encode(errors="replace"))


def card(config: Mapping[str, Any], about: str, facts: Mapping[str, object]) -> str:
    """The card of an adapter whose PEFT config is ``config``."""
    model = config["base_model_name_or_path"]
    known = {
        "Base model": model,
        "Revision": config.get("revision"),
        "LoRA": f"rank {config['r']} on {len(config['target_modules'])} modules",
    }
    rows = (f"| {key} | {literal(value)} |" for key, value in {**known, **facts}.items() if value)
    table = "\n".join(["| | |", "|---|---|", *rows])
    return f"{front_matter('peft', model)}\n# LoRA adapter\n\n{about}\n\n{table}\n\n{_CAUTION}\n"


def merged_card(config: Mapping[str, Any], dtype: str, adapter_card: str) -> str:
    """The card of a base model with an adapter merged in. It goes on with the adapter's own."""
    model = config["base_model_name_or_path"]
    rest = re.sub(r"\A---\n.*?\n---\n", "", adapter_card, flags=re.DOTALL).strip()
    return (
        f"{front_matter('transformers', model)}\n# Merged model\n\n"
        f"{literal(model)} at revision {literal(config['revision'])}, with a LoRA adapter merged "
        f"into its weights, in {dtype}. The base model's licence applies.\n\n"
        f"{rest or 'The adapter had no card to say how it was trained.'}\n"
    )


def front_matter(library: str, model: str) -> str:
    """What the hub reads. It accepts only its own names as a base model."""
    base = f"base_model: {json.dumps(model)}\n" * bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model))
    return f"---\nlibrary_name: {library}\n{base}tags: [lora, federated-learning, fedrobust]\n---\n"


def run_card(start: Start, summary: Mapping[str, Any], member: str | None = None) -> str:
    """For a run's shared adapter, or for the one that ``member`` has kept."""
    scenario, about = start.scenario, SHARED
    attackers = sum(each["attacker"] for each in summary["members"])
    facts = training_facts(start.run, start.rounds, scenario["train"]) | {
        "Organisations": len(summary["members"]),
        "Schedule": scenario["schedule"]["mode"],
        "Defence": f"{', then '.join(summary['rules'])}, with f = {summary['f']}",
        "Server step": summary["server_step"],
        "Simulated attack": attackers and f"{scenario['attack']['name']}, by {attackers}",
        "Seed": str(scenario["seed"]),
    }
    if start.roster:
        facts["Training"] = f"{facts['Training']}{IN_A_DEPLOYMENT}"
    spent = [org["privacy"] for org in summary["organisations"].values() if "privacy" in org]
    if spent:
        steps, epsilon = (max(privacy[key] for privacy in spent) for key in ("steps", "epsilon"))
        private = private_facts(start.rounds, steps, epsilon, spent[0]["delta"])
        private["DP-SGD"] += f" of {len(spent)} organisation(s)"
        if len(spent) < len(summary["members"]):
            private["Training"] += f". Others: {facts['Training']}"
        facts |= private
    if member is None:
        figures = {
            key: value for key, value in (summary["final"] or {}).items() if key != "epsilon"
        }
    else:
        result = summary["organisations"][member]
        about, figures = personal_about(member, result["kept"]), result["personal"]
        facts |= choice_facts(Choice.of(result), result["metric"])
        if "privacy" in result:
            facts |= NOT_PRIVATE
    return card(start.peft_config, about, facts | {"On test rows": listed(figures)})


def personal_about(member: str, kept: str) -> str:
    return f"What {literal(member)} kept from a fedrobust federation: {CANDIDATES[kept]}."


def choice_facts(choice: Choice, metric: str) -> dict[str, object]:
    return {
        "Choice": explanation(choice),
        "Metric": metric,
        "Validation scores": listed(choice.validation),
    }


def training_facts(run: str, rounds: int, train: Mapping[str, Any]) -> dict[str, object]:
    rows = train["batch_size"] * train["accumulation"]
    return {
        "Run": run,
        "Training": f"{rounds} rounds of {train['steps']} AdamW steps of {rows} rows",
        "Learning rate": train["learning_rate"],
    }


def private_facts(rounds: int, steps: int, epsilon: float, delta: float) -> dict[str, str]:
    """These replace ``training_facts``, since DP-SGD takes steps of its own."""
    return {
        "Training": f"{rounds} rounds, with {steps} steps of DP-SGD in all",
        "Learning rate": "",
        "DP-SGD": f"ε = {epsilon:.3g} at δ = {delta:g} for each row",
    }


def listed(figures: Mapping[str, float | None]) -> str:
    return ", ".join(f"{key} {value:.3f}" for key, value in figures.items() if value is not None)


def literal(value: object) -> str:
    """``value`` as a code span, where Markdown and HTML mean nothing."""
    return "`" + re.sub(r"[`|\x00-\x1f]", " ", str(value)) + "`"
