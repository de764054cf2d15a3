"""Thin loops: observe, ask a planner, act."""
