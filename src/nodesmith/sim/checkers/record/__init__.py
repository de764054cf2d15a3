"""What the checkers know of the cluster, and their own reading of its rules."""
