"""Loading an artifact into this process, and running it."""
