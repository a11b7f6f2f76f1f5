"""A run folder's ledger: signed, hash-chained records, and the tensors that they name.

Start at ``records.py``, which defines what is stored. Then read ``history.py``, through which all
other code reads and extends a ledger.

- ``store.py`` holds the files: a SQLite table of records, and objects named by their hash.
- ``summary.py`` and ``summary_warnings.py`` build the sections and the warnings of
  ``summary.json``.
- ``verification.py`` makes the checks of ``fedrobust verify``.
- ``retention.py`` deletes old tensors.
- ``resuming.py`` checks that a run resumes with the settings that it began with.
- ``stored_settings.py`` reads those settings back, from the runs of any release.
"""
