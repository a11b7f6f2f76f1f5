"""Carry gossip messages between real processes, over gRPC with mutual TLS.

Start at ``network.py``, which listens and dials. Each connection is a ``link.py``, which also holds
the rate limits. ``codec.py`` turns messages into bytes, ``transfers.py`` fetches large adapters in
pieces, and ``tls.py`` makes the certificates. ``make proto`` generates ``wire_pb2.py``.
"""
