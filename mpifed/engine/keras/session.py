"""Keras' global state, which one run must not leave to the next in the same process."""

import sys


def forget_models() -> None:
    """Layers are numbered from the start again, and a dtype policy set by a user's file ends."""
    if "keras" in sys.modules:
        import keras

        keras.backend.clear_session(free_memory=False)
