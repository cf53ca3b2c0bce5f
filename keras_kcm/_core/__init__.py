"""Plumbing that every other part shares: one of each."""
