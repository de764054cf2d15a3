"""Watches a simulated cluster for breaches of nodesmith's promises. It shares no logic with the planners."""

from nodesmith.sim.checkers.base import Violation
from nodesmith.sim.checkers.suite import CheckerSuite

__all__ = ["CheckerSuite", "Violation"]
