"""Attacks from the literature, and adaptive ones, with which simulations test a defence.

An attack may poison the attackers' training rows, craft the updates that they send, or both. It
crafts from a ``View`` of the round, which shows every honest update and can try the defence.

Start at ``base.py``, then read a short attack such as ``ipm.py``, and then ``view.py``. Backdoors
start at ``backdoors.py``. The table below gives each attack its name, and docs/reference/attacks.md
lists what they do.
"""

from fedrobust.attacks import (
    a3fl,
    agents,
    alie,
    backdoors,
    ipm,
    mimic,
    min_max,
    named,
    natural,
    network,
    on_off,
    poisoned_fl,
    preferences,
    simple,
    sleeper,
    spike,
    three_d_fed,
    victims,
)

named.BUILT_IN |= {
    "3dfed": three_d_fed.ThreeDFed,
    "a3fl": a3fl.A3FL,
    "alie": alie.ALIE,
    "alie_search": alie.SearchedALIE,
    "backdoor": backdoors.Backdoor,
    "backdoor_composite": backdoors.CompositeBackdoor,
    "backdoor_diligent": sleeper.DiligentBackdoor,
    "backdoor_durable": natural.DurableBackdoor,
    "backdoor_natural": natural.NaturalBackdoor,
    "backdoor_projected": backdoors.ProjectedBackdoor,
    "backdoor_search": sleeper.SearchedBackdoor,
    "backdoor_sentence": backdoors.SentenceBackdoor,
    "backdoor_split": backdoors.SplitBackdoor,
    "cancel": victims.Cancel,
    "dissensus": network.Dissensus,
    "eclipse": network.Eclipse,
    "equivocation": network.Equivocation,
    "forged_rewards": agents.ForgedRewards,
    "free_ride": simple.FreeRide,
    "garbage": simple.Garbage,
    "hidden_product": spike.HiddenProduct,
    "injected_results": agents.InjectedResults,
    "ipm": ipm.IPM,
    "ipm_search": ipm.SearchedIPM,
    "label_flip": simple.LabelFlip,
    "look_alike": victims.LookAlike,
    "mimic": mimic.Mimic,
    "min_max": min_max.MinMax,
    "min_sum": min_max.MinSum,
    "neurotoxin": backdoors.Neurotoxin,
    "noise": simple.Noise,
    "on_off": on_off.OnOff,
    "poisoned_calls": agents.PoisonedCalls,
    "poisoned_fl": poisoned_fl.PoisonedFL,
    "preference_backdoor": preferences.PreferenceBackdoor,
    "preference_flip": preferences.PreferenceFlip,
    "replay": network.Replay,
    "scaling": backdoors.Scaling,
    "sign_flip": simple.SignFlip,
    "sleeper": sleeper.Sleeper,
    "slow_stream": network.SlowStream,
    "spike": spike.Spike,
    "stall": simple.Stall,
    "sybil_flood": network.SybilFlood,
    "sybil_nodes": network.SybilNodes,
    "targeted_flip": natural.TargetedFlip,
}
