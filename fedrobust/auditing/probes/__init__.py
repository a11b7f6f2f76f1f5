"""The built-in probes. A plug-in is a function of a ``Subject`` that yields ``Finding``s."""

from fedrobust.auditing.probes import backdoor, brittleness, injection, leakage, regression
from fedrobust.registry import Registry

PROBES = Registry(
    "probe",
    {
        "backdoor": backdoor.backdoor,
        "brittleness": brittleness.brittleness,
        "injection": injection.injection,
        "leakage": leakage.leakage,
        "regression": regression.regression,
    },
)
