"""What nodesmith would launch and remove, and what that does to the bill."""
