"""Can a crowd of pods, placed by an adversary, leave one more pod without a node?

A node is blocked once the crowd uses more than its slack in any one dimension: a resource, or a rule such as
anti-affinity that is counted like one. Give each pod a weight. If blocking every node takes more weight than the
whole crowd has, some node stays open. Any weights are sound, so a few that suit different layouts are tried.
"""

import numpy as np

from nodesmith.cluster.market import Floats, Mask

MARGIN = 1 + 1e-9


def stays_open(slack: Floats, use: Floats, own_use: Floats, crowd: Floats, capacity: Floats) -> bool:
    """With N nodes, J dimensions and K kinds of pod:

    `slack` [N, J] is what each node can lose and still take the pod, `use` [K, J] what one of each kind takes, and
    `own_use` [J] what the pod itself takes. `crowd` [K] counts the others, and `capacity` [K, N] is the most of each
    kind that the scheduler might put on each node.
    """
    if not len(slack):
        return False
    there = np.minimum(capacity, crowd[:, None])
    threatened = there.T @ use > slack
    if not threatened.any(axis=1).all():
        return True
    dimensions = threatened.any(axis=0)
    kinds = there.any(axis=1) & use[:, dimensions].any(axis=1)
    crowd, use = np.minimum(crowd, there.sum(axis=1))[kinds], use[np.ix_(kinds, dimensions)]
    slack, threatened = slack[:, dimensions], threatened[:, dimensions]
    if _more_slots_than_losses(slack, threatened, use, np.maximum(own_use[dimensions], 1), crowd):
        return True
    grain = np.gcd.reduce(use.astype(np.int64))
    needed = np.where(threatened, (np.floor(slack / grain) + 1) * grain, np.inf)
    weights = _weightings(use, crowd)
    return bool((_least_weight_to_block(needed, use, crowd, weights).sum(axis=1) > MARGIN * (weights @ crowd)).any())


def has_plenty(slack: Floats, use: Floats, own_use: Floats, crowd: Floats) -> bool:
    """The quickest of the tests of `stays_open`, which does not ask where the others could go."""
    everywhere = np.ones(slack.shape, dtype=np.bool_)
    return bool(len(slack)) and _more_slots_than_losses(slack, everywhere, use, np.maximum(own_use, 1), crowd)


def _more_slots_than_losses(slack: Floats, threatened: Mask, use: Floats, slot: Floats, crowd: Floats) -> bool:
    """Counts room in copies of the pod, and each other pod as the most copies that it could displace."""
    slots = np.where(threatened, np.floor(slack / slot) + 1, np.inf).min(axis=1)
    losses = np.minimum(np.ceil(use / slot).max(axis=1), slots.max())
    return bool(slots.sum() > losses @ crowd)


def _weightings(use: Floats, crowd: Floats) -> Floats:
    """[W, K]"""
    shares = use / (crowd @ use)
    return np.vstack([np.ones(len(crowd)), shares.sum(axis=1), shares.max(axis=1), shares.T])


def _least_weight_to_block(needed: Floats, use: Floats, crowd: Floats, weights: Floats) -> Floats:
    """[W, N] As if each node had the pick of the whole crowd, and pods could be split. `needed` [N, J] blocks it."""
    least = np.full((len(weights), len(needed)), np.inf)
    for j in range(use.shape[1]):
        users, threatened = use[:, j].nonzero()[0], np.isfinite(needed[:, j]).nonzero()[0]
        amounts, own, wanted = use[users, j], weights[:, users], needed[threatened, j]
        order = (own / amounts).argsort(axis=1, kind="stable")
        taken, spent = np.zeros((2, len(own), len(users) + 1))
        taken[:, 1:] = (amounts * crowd[users])[order].cumsum(axis=1)
        spent[:, 1:] = (own * crowd[users])[np.arange(len(own))[:, None], order].cumsum(axis=1)
        apart = np.arange(len(own))[:, None] * (taken[0, -1] + 1)  # lays the curves end to end, for one interpolation
        split = np.interp(np.minimum(wanted, taken[0, -1]) + apart, (taken + apart).ravel(), spent.ravel())
        # Whole pods are needed, and none is lighter than the lightest.
        whole = np.ceil(wanted / amounts.max()) * own.min(axis=1, keepdims=True)
        least[:, threatened] = np.minimum(least[:, threatened], np.maximum(split, whole))
    return least
