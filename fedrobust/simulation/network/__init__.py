"""Virtual time and made-up networks, on which waiting takes no real time.

Start at ``clock.py``, which says how long each member takes. ``arrivals.py`` orders the answers of
an asynchronous run, and ``grid.py`` is a Flower grid in one process.
"""
