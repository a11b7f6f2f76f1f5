"""Real processes over TLS: faults, large adapters and overhead."""
