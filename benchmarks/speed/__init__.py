"""Training, rules and the simulator, beside other libraries."""
