"""The built-in optimizers, and the construction of an arm's optimizer."""
