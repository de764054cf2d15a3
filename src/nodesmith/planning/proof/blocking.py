"""Can a crowd of pods, placed by an adversary, leave one more pod without a node?

A node is blocked once the crowd uses more than its slack in any one dimension: a resource, or a rule such as
anti-affinity that is counted like one. Give each pod a weight. If blocking every node takes more weight than the
whole crowd has, some node stays open. Any weights are sound, so a few that suit different layouts are tried.
"""

from collections.abc import Iterator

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
    return any(
        _least_weight_to_block(slack, threatened, use, crowd, weights).sum() > MARGIN * (weights @ crowd)
        for weights in _weightings(use, crowd)
    )


def _more_slots_than_losses(slack: Floats, threatened: Mask, use: Floats, slot: Floats, crowd: Floats) -> bool:
    """Counts room in copies of the pod, and each other pod as the most copies that it could displace."""
    slots = np.where(threatened, slack // slot + 1, np.inf).min(axis=1)
    losses = np.minimum(np.ceil(use / slot).max(axis=1), slots.max())
    return bool(slots.sum() > losses @ crowd)


def _weightings(use: Floats, crowd: Floats) -> Iterator[Floats]:
    shares = use / (crowd @ use)
    yield np.ones(len(crowd))
    yield shares.sum(axis=1)
    if use.shape[1] > 1:
        yield shares.max(axis=1)
        yield from shares.T


def _least_weight_to_block(slack: Floats, threatened: Mask, use: Floats, crowd: Floats, weights: Floats) -> Floats:
    """[N] As if each node had the pick of the whole crowd, and pods could be split."""
    least = np.full(len(slack), np.inf)
    for dimension in range(use.shape[1]):
        users = np.flatnonzero(use[:, dimension])
        users = users[np.argsort(weights[users] / use[users, dimension], kind="stable")]
        amounts = use[users, dimension]
        grain = np.gcd.reduce(amounts.astype(np.int64))
        needed = (slack[:, dimension] // grain + 1) * grain
        spent = np.interp(needed, np.cumsum([0, *amounts * crowd[users]]), np.cumsum([0, *(weights * crowd)[users]]))
        # Whole pods are needed, and none is lighter than the lightest.
        whole = np.ceil(needed / amounts.max()) * weights[users].min()
        least = np.minimum(least, np.where(threatened[:, dimension], np.maximum(spent, whole), np.inf))
    return least
