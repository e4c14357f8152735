"""The JAX back end, which trains a batch of clients side by side in one compiled program."""
