"""Keras models, losses and optimisers, written once for every back end."""
