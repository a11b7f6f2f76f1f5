"""The built-in probes of text. Those of agents are in ``agents``, and ``api.probes`` names all."""
