"""Starts moves, sees them through or rolls them back, and says why nodes stay."""
