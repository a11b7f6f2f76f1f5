"""The coordinator's process, behind ``fedrobust serve``.

Start with ``serve`` in ``process.py``, which shows the stages of a run from top to bottom. A
node's request then passes through these modules, in this order:

- ``https.py`` ends TLS, and ``desk.py`` takes out the requests of those who are enrolling.
- ``gateway.py`` checks who is calling. ``streaming.py`` moves the large content.
- ``dispatcher.py`` carries tasks and replies over Flower's SuperLink, for the ``nodes.py``.
- ``run.py`` makes each task, takes each reply, and decides when to merge.

Meanwhile ``loop.py`` tells the run the time, and keeps the SuperLink alive.
"""
