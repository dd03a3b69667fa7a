"""Looking after a store: how large it is, how often it helps, and pruning it."""
