"""Drain proofs: an order of eviction under which every choice open to the scheduler leaves room for the rest."""
