"""What `htpflow init` does: find a model's data, try the first stages, and write a spec that builds."""
