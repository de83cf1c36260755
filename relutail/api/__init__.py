"""The public functions: each checks its options, runs, and labels the result."""
