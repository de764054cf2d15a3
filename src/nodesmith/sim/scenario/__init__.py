"""The Scenario document: the world of a simulation, where it starts, and what happens when."""
