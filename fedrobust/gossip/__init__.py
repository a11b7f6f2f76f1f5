"""Training with no server. Only ``network`` opens a socket or reads a clock."""
