"""The process that `nodesmith run` starts: its leader election, ports and signals."""
