"""What the benchmarks share: timing, pages of results, tasks, and models with random weights."""
