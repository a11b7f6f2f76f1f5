"""Instruction data: from a user's files to the tokens that are trained.

    file or dataset -> rows -> samples -> tokens

A *row* is one record of a file, with whatever columns the file has. A *sample* (``samples.py``) is
a conversation in the one form that the rest of fedrobust uses. Start at ``reader.py``, which makes
samples, and then read ``tokens.py``.

- Which files to read: ``organisations.py``, ``splits.py`` and ``stray_files.py``.
- From a file to rows: ``formats.py`` chooses among ``csv_files.py``, ``json_files.py``,
  ``xlsx_files.py`` and ``arrow_tables.py``.
- From a row to samples: ``shapes.py`` finds the columns, and ``row_samples.py`` reads them.
- From a sample to tokens: ``tokens.py``, with ``chat/`` for the model's chat template.
- Beside these: ``holdouts.py`` sets test rows aside, ``survey.py`` counts for ``data check``, and
  ``sheets.py`` writes and reads spot-check sheets.
"""
