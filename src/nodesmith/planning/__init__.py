"""Decisions: a model goes in, a plan and its reasons come out."""
