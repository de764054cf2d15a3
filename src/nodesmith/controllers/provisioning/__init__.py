"""The controllers that create NodeClaims for pending pods, static pools and CapacityBuffers."""
