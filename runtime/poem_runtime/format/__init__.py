"""What an artifact's manifest records."""
