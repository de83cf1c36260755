"""A model near a minimum, as the random matrices of its linearised SGD."""
