"""What each client is worth: Shapley values and their cheaper relatives."""
