"""A run's results in sentences: whether it was worth joining, and what else its members did."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fedrobust.errors import quote
from fedrobust.ledger.records import TASK_SUCCESS, Choice, compared_for_gain
from fedrobust.member.choice import explanation

KINDS = ("base", "alone", "shared", "personal", "pooled")


@dataclass(frozen=True)
class Worth:
    """Honest organisations' scores under each kind of model."""

    organisations: Mapping[str, Mapping[str, Any]]
    """The summary's entries for those that were scored."""

    @staticmethod
    def of(summary: Mapping[str, Any]) -> "Worth | None":
        scored = {name: own for name, own in summary["organisations"].items() if "shared" in own}
        return Worth(scored) if scored else None

    @property
    def kinds(self) -> list[str]:
        """The models that were measured."""
        return [kind for kind in KINDS if kind in next(iter(self.organisations.values()))]

    @property
    def kept(self) -> str:
        """The model that an organisation leaves with."""
        return compared_for_gain(self.kinds)[0]

    @property
    def of_agents(self) -> bool:
        return any(own["metric"] == TASK_SUCCESS for own in self.organisations.values())

    def mean(self, kind: str) -> float:
        return fmean(own[kind]["score"] for own in self.organisations.values())

    def gain(self, name: str) -> float:
        """Over training alone where that was measured, and otherwise over the base model."""
        own, (kept, baseline) = self.organisations[name], compared_for_gain(self.kinds)
        return float(own[kept]["score"] - own[baseline]["score"])

    def gain_text(self, *names: str) -> str:
        """The mean gain of these organisations, with its 95% interval if the run stored margins.

        They may share test rows, so their errors are taken to add up, and not to cancel.
        """
        gain = fmean(map(self.gain, names))
        margins = [self.organisations[name].get("gain_margin") for name in names]
        if None in margins:
            return f"{gain:+.2f}"
        return f"{gain:+.2f} ± {fmean(margin or 0 for margin in margins):.2f}"

    def reasons(self) -> dict[str, str]:
        """Why each organisation kept what it kept, and what its spot checks found."""
        entries = self.organisations.items()
        return {name: explanation(Choice.of(entry)) for name, entry in entries if "kept" in entry}

    def verdict(self) -> str:
        gains = {name: self.gain(name) for name in self.organisations}
        than = "training alone" if "alone" in self.kinds else "the base model"
        worst = min(gains, key=gains.__getitem__)
        text = (
            f"{sum(gain > 0 for gain in gains.values())} of {len(gains)} organisations leave with "
            f"a higher score than {than} gives. The mean gain is {self.gain_text(*gains)}, and "
            f"the least is {self.gain_text(worst)}, for {worst}."
        )
        hint = ' To compare with training alone, set evaluation.baselines = ["alone"].'
        return text if "alone" in self.kinds or self.of_agents else text + hint


def rulings(summary: Mapping[str, Any]) -> Iterator[str]:
    if spent := [own["privacy"] for own in summary["organisations"].values() if "privacy" in own]:
        yield (
            f"{len(spent)} member(s) trained privately, and spent at most ε = "
            f"{summary['final']['epsilon']:.3g} for each row, at δ = {spent[0]['delta']:g}. That "
            "covers their updates and the shared adapter, and not what they train at home."
        )
    for name in dict.fromkeys(each["member"] for each in summary["rollouts"]):
        own = [each for each in summary["rollouts"] if each["member"] == name]
        episodes, successes = (sum(each[key] for each in own) for key in ("episodes", "successes"))
        yield f"{name} rolled out {episodes} episodes, of which {successes} succeeded."
    aside = Counter((each["member"], each["reason"]) for each in summary["set_aside"])
    for (name, reason), count in aside.items():
        yield f"{name} was set aside in {count} merge(s): {reason}."
    for review in summary["reviews"]:
        where = f"Merge {review['round']}:"
        if review["searched"] and not review["upheld"]:
            heard = sum(
                d["role"] == "auditor" and d["verdict"] is not None for d in review["duties"]
            )
            yield f"{where} {heard} auditor(s) searched, and no backdoor was confirmed."
        for each in review["upheld"]:
            trigger, payload = (quote(each["claim"][key]) for key in ("trigger", "payload"))
            yield f"{where} {len(each['by'])} confirmed that {trigger} brings {payload}."
        accused = review["harmful"] | {
            n: by for e in review["upheld"] for n, by in e["blamed"].items()
        }
        for name in review["harmful"]:
            yield f"{where} {name}'s update was vetoed, since the merge was far better without it."
        for name, until in review["quarantined"].items():
            why = (
                f"accused by {', '.join(accused[name])}"
                if name in accused
                else "its updates are private"
            )
            yield f"{where} {name} is in quarantine through merge {until}: {why}."
        if review["held_back"]:
            yield f"{where} held back. `rollback --to {review['round']}` still gives it."
