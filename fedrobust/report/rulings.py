"""What rollout workers and review have done in a run, in sentences."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from fedrobust.errors import quote


def rulings(summary: Mapping[str, Any]) -> Iterator[str]:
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
