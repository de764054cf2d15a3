"""A node's life, from its claim to its end."""
