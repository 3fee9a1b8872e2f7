"""What is known exactly about a random network."""
