"""The commands: their flags, help and output."""
