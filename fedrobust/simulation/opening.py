"""A simulated run's first record."""

from fedrobust.data.chat import FALLBACK_TEMPLATE
from fedrobust.federation.review.roles import draw
from fedrobust.gossip.topology import assess
from fedrobust.ledger.records import MemberEntry, Metrics, Start
from fedrobust.membership.keys import Signer, digest
from fedrobust.simulation.crew import Crew
from fedrobust.simulation.identity import run_id
from fedrobust.simulation.screened import Screened
from fedrobust.simulation.setup import Setup


def opening(
    setup: Setup,
    crew: Crew,
    screened: Screened,
    key: Signer,
    metrics: Metrics,
    objects: list[bytes],
) -> Start:
    """``objects`` are the starting model and, if there are any, the frozen factors."""
    members = [
        MemberEntry(
            name=name,
            key=crew.members[name].key.public,
            rows=len(rows),
            flagged=screened.flagged.get(name, []),
            attacker=name in setup.cast.poisoned,
        )
        for name, rows in setup.cast.without(screened.flagged).rows.items()
    ]
    return Start(
        run=run_id(setup.identity),
        coordinator=key.public,
        scenario=setup.scenario.model_dump(),
        identity=setup.identity,
        planned=list(setup.planned),
        rounds=setup.scenario.rounds,
        members=members,
        model=digest(objects[0]),
        frozen=digest(objects[1]) if crew.frozen else None,
        scale=setup.scenario.lora.scale,
        peft_config=crew.learner.peft_config(),
        chat_template=FALLBACK_TEMPLATE if crew.learner.encoder.chat.fallback else None,
        transport=setup.scenario.schedule.transport,
        damping=setup.scenario.schedule.damping,
        draws=draw(run_id(setup.identity), 0) if setup.scenario.defence.review else None,
        metrics=metrics,
        notes=[
            *setup.corpus.notes,
            *_token_notes(setup, crew),
            *screened.notes,
            *_rule_notes(setup),
        ],
    )


def _rule_notes(setup: Setup) -> list[str]:
    attackers, f = len(setup.cast.poisoned), setup.rule.tolerated(len(setup.cast.rows))
    too_many = f"{attackers} member(s) attack, and {setup.rule} allows for f = {f}."
    notes, scenario = [too_many] * (attackers > f), setup.scenario
    if scenario.schedule.mode == "gossip":
        notes.append(assess(scenario.gossip, setup.rule, len(setup.cast.rows), scenario.rounds))
    return notes


def _token_notes(setup: Setup, crew: Crew) -> list[str]:
    learner, notes = crew.learner, []
    if learner.encoder.chat.fallback:
        notes.append("The model has no chat template, so adapter/chat_template.jinja was used.")
    if cut := sum(training.batches.cut for training in crew.clean.values()):
        notes.append(
            f"{cut} of {len(setup.corpus.train)} training samples are over {learner.max_length} "
            "tokens, and were cut into windows that keep every answer token."
        )
    return notes
