"""The user's data files, as arrays."""
