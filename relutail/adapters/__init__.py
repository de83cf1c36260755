"""A user's model, loss and data, as gradients and curvature products: one adapter a framework."""
