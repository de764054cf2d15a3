"""The checkers, in one module for each promise."""
