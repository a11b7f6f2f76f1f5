"""Hidden updates: two servers merge members' updates, and neither can read one.

A member adds a random *mask* to its update. The coordinator gets the masked update, and the *second
server* can work out the mask. Neither array says anything without the other. In each round the
second server answers two requests, and the coordinator subtracts each from its own like figure:

1. A short *sketch* of each mask. That opens the updates' sketches, which the rule judges.
2. One weighted sum of the masks. That opens the merged update.

docs/explanation/hidden-updates.md says who learns what. Read the files in this order:

- ``coordinates.py`` turns an update into a list of numbers that can be summed.
- ``masks.py`` and ``sketches.py`` are the arithmetic, which is modulo 2³².
- ``shares.py`` is what a member sends.
- ``second_server.py`` is all that the second server decides.
- ``merging.py`` is the coordinator's part, and ``space.py`` is what its rule sees.
"""
