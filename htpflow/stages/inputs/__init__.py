"""A spec's model and data, as hashed inputs of Actions."""
