"""Folded gradients from each kind of model. The folding runs where the gradients are made."""
