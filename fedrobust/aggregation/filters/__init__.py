"""The built-in update filters, one to a file. ``FILTERS`` finds them, and plug-ins, by name.

A filter runs before the rule, and decides how much each member counts. Start at ``UpdateFilter``
in ``../steps.py``, and then read ``duplicates.py``.
"""

from fedrobust.aggregation.filters.coalitions import Coalitions
from fedrobust.aggregation.filters.duplicates import Duplicates
from fedrobust.registry import Registry

FILTERS = Registry("filter", {"coalitions": Coalitions, "duplicates": Duplicates}, from_files=True)
