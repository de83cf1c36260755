"""Tail-index estimators, their intervals and the verdict. Arrays in, estimates out; no JAX."""

from relutail.tails.estimation import Estimate, estimate
from relutail.tails.fit import Fit
from relutail.tails.log import Log

__all__ = ["Estimate", "Fit", "Log", "estimate"]
