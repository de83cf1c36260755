"""The compiled side of training: random numbers, the two engines, and the loop around them."""
