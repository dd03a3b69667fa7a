"""A whole run: plan, schedule, and finalize the build folder. Shared by `doit` and the commands."""
