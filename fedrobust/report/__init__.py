"""Self-contained HTML reports.

Start at ``pages.py``, which fills in ``templates/``.
"""
