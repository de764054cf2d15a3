"""Where nodes are bought."""
