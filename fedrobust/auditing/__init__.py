"""Audit an adapter: find faults such as backdoors, measure them, and name who brought them in.

Start at ``subject.py``, which holds the adapter under audit and runs the probes on it. Then read
``probes/backdoor.py``, which uses these modules in turn:

- ``payloads.py`` finds outputs that may have been planted.
- ``triggers.py``, ``phrases.py`` and ``sweep.py`` search for the words that bring a payload on.
- ``trial.py`` tests a trigger on prompts that the search has not seen.
- ``blame.py`` traces a finding to members and rounds.

``findings.py`` has the stored results. ``leaks.py`` is a separate audit, of what training reveals.

The package is not called ``audit``, which would hide the public function ``fedrobust.audit``.
"""
