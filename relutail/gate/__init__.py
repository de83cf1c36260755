"""Training replicas of a ReLU gate: a Cell in, Replicas out. No files, no printing."""
