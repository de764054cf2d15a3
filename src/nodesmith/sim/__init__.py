"""A cluster in memory, in virtual time."""
