"""How peers agree on one adapter after their last step.

Start at ``consensus.py``, the voting protocol. ``votes.py`` counts the votes, and ``closing.py``
computes the adapter that is voted on.
"""
