"""Checkers that watch a simulated cluster for broken promises. They share no logic with the planners."""
