"""Keys, signatures and the roster: who may take part in a federation, and who sent what.

Start at ``roster.py``, which says who the members are, and then read ``signing.py``.

- ``keyring.py`` makes and reads an organisation's secret keys.
- ``amendments.py`` holds the steps behind the ``fedrobust roster`` commands.
- ``signed_rosters.py`` stops a key from signing two rival versions of the roster.
- ``documents.py`` reads and writes all of these as JSON files.
- ``certificates.py`` issues the coordinator's TLS certificate.
"""
