"""The far tail of any Markov chain: a step and a level in, a survival curve and a verdict out."""
