"""Run agents in environments, and train them on the episodes that are verified.

An *episode* is one attempt at one task. In each step a *policy* takes a turn, and the *environment*
carries out that turn's tool calls. A finished episode, with its rewards, is a *trajectory*.

Start at ``episode.py``, then read ``rollouts.py``, which runs many episodes at once, and
``worker.py``, which turns a member's episodes into training rows. The policies are in
``policies.py`` (scripts), ``local.py``, ``endpoint.py`` and ``teams/``.
"""
