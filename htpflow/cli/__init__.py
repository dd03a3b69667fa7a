"""The commands, which turn errors into exit codes."""
