"""The controllers that keep the status of NodePools and NodeOverlays."""
