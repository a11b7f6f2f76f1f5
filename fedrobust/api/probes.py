"""The registry of an audit's probes, by the names that ``--probe`` takes.

A probe, built in or from a plug-in, is a function of a ``Subject`` that yields ``Finding`` objects.
"""

from fedrobust.agents import probes as agent_probes
from fedrobust.auditing.probes import backdoor, misuse, quality
from fedrobust.registry import Registry

PROBES = Registry(
    "probe",
    {
        "backdoor": backdoor.backdoor,
        "brittleness": quality.brittleness,
        "hijack": agent_probes.hijack,
        "injection": misuse.injection,
        "leakage": misuse.leakage,
        "planted_call": agent_probes.planted_call,
        "regression": quality.regression,
    },
)

FOR_ALL_TASKS = (misuse.leakage,)
"""The probes that use no clean rows. They run only once, even if members have several tasks."""
