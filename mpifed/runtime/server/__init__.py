"""Rank 0's side of a round."""
