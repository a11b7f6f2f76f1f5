"""Poisoned rows that screening finds, clean rows that it loses, and its speed."""
