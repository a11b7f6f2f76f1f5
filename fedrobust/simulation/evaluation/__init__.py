"""Measurements of a simulated run's models. ``evaluator.py`` takes them all."""
