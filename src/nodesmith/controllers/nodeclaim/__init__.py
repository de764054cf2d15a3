"""The controller that leads each NodeClaim from its launch to its termination."""
