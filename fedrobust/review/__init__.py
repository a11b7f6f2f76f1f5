"""Review: members test a merge on their own rows, before the merge is stored.

First, auditors search the merge for backdoors, and report each as a claim. Then reviewers try to
reproduce the claims, and object to updates that do harm. Up to ``f`` members may lie, so a claim or
an objection counts only when ``f + 1`` of them make it.

Start at ``session.py``, which runs one review and counts the votes. ``messages.py`` has the request
and the verdict, ``roles.py`` decides who is called, and ``contributions.py`` makes the altered
merges that trace a backdoor to its senders.

Two parts are elsewhere. ``federation/review_policy.py`` decides when there is a review and what
follows from it, and ``member/reviewer.py`` gives one member's verdict.
"""
