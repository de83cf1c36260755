"""Kept in the source, so that a tree runs without being installed."""

__version__ = "0.2.0"
