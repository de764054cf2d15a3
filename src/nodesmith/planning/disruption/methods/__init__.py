"""The ways to find nodes worth removing."""
