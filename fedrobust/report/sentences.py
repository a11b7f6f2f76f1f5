"""A run's results in sentences, for its page and for the terminal.

``OrganisationScores`` says whether the run was worth joining. ``run_events`` says what else
happened in it: privacy that was spent, rollouts, and the outcomes of reviews. Both read the run's
``summary.json``.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fedrobust.errors import quote
from fedrobust.ledger.records import TASK_SUCCESS, Choice, compared_for_gain
from fedrobust.member.choice import explain_choice

KINDS = ("base", "alone", "shared", "personal", "pooled")
"""The kinds of model on which an organisation can be scored, in the order that tables show."""


@dataclass(frozen=True)
class OrganisationScores:
    """What the run was worth to each honest organisation: its score under each kind of model."""

    organisations: Mapping[str, Mapping[str, Any]]
    """The summary's entries for the organisations that were scored."""

    @staticmethod
    def of(summary: Mapping[str, Any]) -> "OrganisationScores | None":
        """The worth of the run with this summary, or None if it scored no organisation."""
        entries = summary["organisations"]
        scored = {name: entry for name, entry in entries.items() if "shared" in entry}
        return OrganisationScores(scored) if scored else None

    @property
    def kinds(self) -> list[str]:
        """The kinds of model that were scored. They are the same for every organisation."""
        first_entry = next(iter(self.organisations.values()))
        return [kind for kind in KINDS if kind in first_entry]

    @property
    def kept(self) -> str:
        """The kind of model that an organisation leaves with."""
        kept, _ = compared_for_gain(self.kinds)
        return kept

    @property
    def is_about_agents(self) -> bool:
        return any(entry["metric"] == TASK_SUCCESS for entry in self.organisations.values())

    def mean(self, kind: str) -> float:
        """The organisations' mean score under one kind of model."""
        return fmean(entry[kind]["score"] for entry in self.organisations.values())

    def gain(self, name: str) -> float:
        """The kept model's lead over training alone or, if that was not scored, over the base."""
        entry = self.organisations[name]
        kept, baseline = compared_for_gain(self.kinds)
        return float(entry[kept]["score"] - entry[baseline]["score"])

    def gain_text(self, *names: str) -> str:
        """The mean gain of these organisations, with its 95% interval if the run stored margins.

        They may share test rows, so their errors are taken to add up, and not to cancel.
        """
        gain = fmean(map(self.gain, names))
        margins: list[Any] = [self.organisations[name].get("gain_margin") for name in names]
        if None in margins:
            return f"{gain:+.2f}"
        return f"{gain:+.2f} ± {fmean(margins):.2f}"

    def reasons(self) -> dict[str, str]:
        """Why each organisation kept the adapter that it did, and what its spot checks found."""
        return {
            name: explain_choice(Choice.from_entry(entry))
            for name, entry in self.organisations.items()
            if "kept" in entry
        }

    def verdict(self) -> str:
        """Say how many organisations gained, and by how much."""
        names = list(self.organisations)
        gainer_count = sum(self.gain(name) > 0 for name in names)
        worst = min(names, key=self.gain)
        baseline = "training alone" if "alone" in self.kinds else "the base model"
        text = (
            f"{gainer_count} of {len(names)} organisations leave with a higher score than "
            f"{baseline} gives. The mean gain is {self.gain_text(*names)}, and the least is "
            f"{self.gain_text(worst)}, for {worst}."
        )
        if "alone" not in self.kinds and not self.is_about_agents:
            text += ' To compare with training alone, set evaluation.baselines = ["alone"].'
        return text


def run_events(summary: Mapping[str, Any]) -> Iterator[str]:
    """Sentences on a run's privacy, its rollouts, the members that were set aside, and reviews."""
    entries = summary["organisations"].values()
    spent = [entry["privacy"] for entry in entries if "privacy" in entry]
    if spent:
        yield (
            f"{len(spent)} member(s) trained privately, and spent at most ε = "
            f"{summary['final']['epsilon']:.3g} for each row, at δ = {spent[0]['delta']:g}. That "
            "covers their updates and the shared adapter, and not what they train at home."
        )

    tallies_by_member = defaultdict(list)
    for tally in summary["rollouts"]:
        tallies_by_member[tally["member"]].append(tally)
    for name, tallies in tallies_by_member.items():
        episodes = sum(tally["episodes"] for tally in tallies)
        successes = sum(tally["successes"] for tally in tallies)
        yield f"{name} rolled out {episodes} episodes, of which {successes} succeeded."

    set_aside = Counter((entry["member"], entry["reason"]) for entry in summary["set_aside"])
    for (name, reason), count in set_aside.items():
        yield f"{name} was set aside in {count} merge(s): {reason}."

    for review in summary["reviews"]:
        for sentence in _review_sentences(review):
            yield f"Merge {review['round']}: {sentence}"


def _review_sentences(review: Mapping[str, Any]) -> Iterator[str]:
    """What the review of one merge found, and what it decided."""
    if review["searched"] and not review["upheld"]:
        auditor_count = sum(
            duty["role"] == "auditor" and duty["verdict"] is not None for duty in review["duties"]
        )
        yield f"{auditor_count} auditor(s) searched, and no backdoor was confirmed."

    accusers = dict(review["harmful"])
    for finding in review["upheld"]:
        trigger = quote(finding["claim"]["trigger"])
        payload = quote(finding["claim"]["payload"])
        yield f"{len(finding['by'])} confirmed that {trigger} brings {payload}."
        accusers |= finding["blamed"]

    for name in review["harmful"]:
        yield f"{name}'s update was vetoed, since the merge was far better without it."
    for name, last_merge in review["quarantined"].items():
        reason = "its updates are private"
        if name in accusers:
            reason = f"accused by {', '.join(accusers[name])}"
        yield f"{name} is in quarantine through merge {last_merge}: {reason}."
    if review["held_back"]:
        yield f"held back. `rollback --to {review['round']}` still gives it."
