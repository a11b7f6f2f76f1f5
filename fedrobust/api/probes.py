"""The probes by name. A plug-in is a function of a ``Subject`` that yields ``Finding``s."""

from fedrobust.agents import probes as agents
from fedrobust.auditing.probes import backdoor, misuse, quality
from fedrobust.registry import Registry

PROBES = Registry(
    "probe",
    {
        "backdoor": backdoor.backdoor,
        "brittleness": quality.brittleness,
        "hijack": agents.hijack,
        "injection": misuse.injection,
        "leakage": misuse.leakage,
        "planted_call": agents.planted_call,
        "regression": quality.regression,
    },
)

FOR_ALL_TASKS = (misuse.leakage,)
"""These use no clean rows, so where members have several tasks they still run only once."""
