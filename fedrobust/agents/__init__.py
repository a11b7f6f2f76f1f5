"""Roll a policy out in environments, and learn from what is verified."""
