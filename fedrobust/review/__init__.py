"""Members test a merge on their own rows. A claim counts once ``f + 1`` of them reproduce it.

Start at ``session.py``. ``federation/review_policy.py`` decides when there is a review, and
``member/reviewer.py`` gives a verdict.
"""
