"""The checks of the gates, by subject."""
