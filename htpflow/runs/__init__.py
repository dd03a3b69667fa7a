"""A whole run: plan, schedule, and settle the build folder. Shared by `doit` and the commands."""
