"""Training with no server: accuracy, faults and scale."""
