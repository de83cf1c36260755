"""Saved results, and the user's data files."""
