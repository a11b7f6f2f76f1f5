"""Agents that learn from episodes, alone, together and under attack."""
