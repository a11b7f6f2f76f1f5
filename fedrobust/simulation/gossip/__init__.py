"""Gossip on the virtual clock: the real peers, codec and limits, on a made-up network.

Start at ``rounds.py``, which runs one step at a time and stores it. ``peers.py`` moves the peers
from event to event, and ``adversary.py`` makes the attackers' messages.
"""
