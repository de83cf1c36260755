"""The predicted tail index."""
