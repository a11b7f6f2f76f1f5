"""Whole federations on one machine: scenarios, simulated runs, and matrices of runs.

Start at ``simulate`` in ``fedrobust/api/simulations.py``. That one function shows a run's six
stages in order:

1. Read: ``scenario/inputs.py`` checks the settings and reads the rows.
2. Plan: ``scenario/setup.py`` shares the rows out, and chooses the settings that were left out.
3. Rounds: ``rounds.py`` trains and merges the shared adapter.
4. Work at home: ``home.py`` has each honest member train the adapter that it keeps.
5. Score: ``scoring.py`` tests every model, and closes the ledger.
6. Report: the outputs are written from the ledger, and ``fedrobust/report`` makes the page.

``run_folder.py`` locks the run's folder, and finds any stored run to resume. ``run.py`` holds what
stages 3 to 5 share.

Runs differ only in stage 3. The rounds go through a server (``server.py``), by gossip
(``gossip/``), or through a server whose members train on Ray (``ray/``). A rehearsal
(``rehearsal/``) reads and plans in the same way, and leaves the later stages to real processes.
"""
