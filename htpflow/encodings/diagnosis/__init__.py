"""Where accuracy went, and which wider tensors bring it back. All of it runs on the CPU."""
