"""What an app ships, gathered from a whole build."""
