"""The built-in probes of text models. A probe is a function of a ``Subject`` that yields findings.

Start at ``misuse.py``, which has the simplest. The probes of agents are in ``agents/probes.py``,
and ``api/probes.py`` registers all probes by name.
"""
