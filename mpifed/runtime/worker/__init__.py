"""A worker's side of a round."""
