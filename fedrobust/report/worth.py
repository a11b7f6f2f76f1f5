"""Was it worth joining? Each organisation's scores, and what they come to."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

KINDS = ("base", "alone", "shared", "personal", "pooled")


@dataclass(frozen=True)
class Worth:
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
        return "personal" if "personal" in self.kinds else "shared"

    def mean(self, kind: str) -> float:
        return fmean(own[kind]["score"] for own in self.organisations.values())

    def gain(self, name: str) -> float:
        """Over training alone where that was measured, and otherwise over the base model."""
        own = self.organisations[name]
        return float(own[self.kept]["score"] - own.get("alone", own["base"])["score"])

    def verdict(self) -> str:
        gains = {name: self.gain(name) for name in self.organisations}
        than = "training alone" if "alone" in self.kinds else "the base model"
        worst = min(gains, key=gains.__getitem__)
        text = (
            f"{sum(gain > 0 for gain in gains.values())} of {len(gains)} organisations leave with "
            f"a higher score than {than} gives. The mean gain is {fmean(gains.values()):+.2f}, and "
            f"the least is {gains[worst]:+.2f}, for {worst}."
        )
        hint = ' To compare with training alone, set evaluation.baselines = ["alone"].'
        return text if "alone" in self.kinds else text + hint
