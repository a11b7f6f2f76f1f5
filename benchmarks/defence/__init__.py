"""Attacks against rules, review and the audit."""
