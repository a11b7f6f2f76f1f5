"""Test helpers for people who write their own rules and attacks.

``check_rule`` and ``check_attack``, in ``conformance.py``, test that a plug-in behaves as a run
requires. ``tiny_model``, in ``tiny.py``, makes a model for experiments that needs no download.
"""

from fedrobust.testing.conformance import check_attack, check_rule
from fedrobust.testing.tiny import tiny_model

__all__ = ["check_attack", "check_rule", "tiny_model"]
