"""The command line: its commands, their options, and the wiring of the controller's process."""
