"""What to launch for pending pods, static pools and CapacityBuffers."""
