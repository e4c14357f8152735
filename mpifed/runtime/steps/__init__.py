"""The features of a round, each a step of the chain or an observer."""
