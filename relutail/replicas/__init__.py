"""Training many replicas of the user's JAX model."""
