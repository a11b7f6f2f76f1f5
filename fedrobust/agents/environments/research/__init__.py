"""The ``research`` environment: answer questions from a collection of documents, with citations.

Start at ``environment.py``. Its questions come from ``generated.py``, about a made-up world, or
from ``folder.py``, about a user's documents.
"""
