"""Aggregation: turn members' updates into one merged model, although some may be hostile.

A merge has three parts:

1. ``admission.py`` checks each member's tensors, and refuses malformed ones.
2. ``spaces/`` measures the admitted updates: their lengths, distances and angles.
3. ``engine.py`` runs a chain of steps on them: ``filters/``, then the mixers, the rule and the
   server optimiser in ``rules/``. ``chain.py`` builds that chain from text such as ``"nnm+krum"``.

Start at ``steps.py``, which is what a rule sees. Then read ``rules/caf.py`` and ``engine.py``.
"""
