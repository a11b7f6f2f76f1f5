"""A member's process, behind ``fedrobust join``. A gossip peer uses its worker and files too.

Start with ``Membership.run`` in ``process.py``, which shows the stages of a run from top to bottom.

- ``task_loop.py`` takes tasks from the coordinator, over a ``connection.py``.
- ``worker.py`` answers each task, with the help of ``limits.py`` (what the node refuses to do),
  ``session.py`` (loading the model), ``scoring.py``, ``accounting.py`` (what each update spends)
  and ``adapters.py`` (writing the results).
- ``workload.py`` tells the operator the plan, and ``earlier.py`` loads the last run's adapter.
- ``settings.py`` and ``rows.py`` read the member's files.
- ``store.py``, ``last_reply.py``, ``activity.py`` and ``personal.py`` keep the node's folder.
"""
