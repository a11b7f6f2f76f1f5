"""What differential privacy costs, and what leaks without it."""
