"""What people read. Reads gate.json and profile.json only."""
