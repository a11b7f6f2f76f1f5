"""How organisations get into a federation's roster, by invitation.

1. A host runs ``init`` (``founding.py``), and ``invite`` for each organisation (``register.py``).
2. An organisation runs ``join`` with its invitation (``invitations.py``, ``joining.py``). It makes
   its keys, and sends the public ones to the host's desk (``client.py``, ``messages.py``).
3. The host proposes a roster that includes it (``register.py``). The founders all sign the first
   roster as they join. For a later newcomer, members run ``approve`` (``approval.py``).

Start with ``joining.py``, and then read ``register.py``. The desk is ``server/desk.py``.
"""
