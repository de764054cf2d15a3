"""The arithmetic of whether some pods, placed in the worst way, can leave one more pod without a node.

A node is blocked once the arrivals use more than its slack in any one dimension: a resource, or a rule such as
anti-affinity that is counted like one. Give each pod a weight. If blocking every node takes more weight than all the
arrivals have, some node stays open. Any weights are sound, so a few that suit different layouts are tried.
"""

import numpy as np

from nodesmith.cluster.offerings import Floats, Mask

MARGIN = 1 + 1e-9
EXACT_BELOW = 2**53  # a larger sum of amounts is rounded, and proves nothing


def stays_open(slack: Floats, use: Floats, own_use: Floats, arrivals: Floats, capacity: Floats) -> bool:
    """Whether some node is sure to keep room for the pod, with N nodes, J dimensions and K classes.

    `slack` [N, J] is what each node can lose and still take the pod, `use` [K, J] what one of each class takes, and
    `own_use` [J] what the pod itself takes. `arrivals` [K] counts the others, and `capacity` [K, N] is the most of each
    class that the scheduler might put on each node.
    """
    if not len(slack):
        return False
    there = np.minimum(capacity, arrivals[:, None])
    threatened = there.T @ use > slack
    if not threatened.any(axis=1).all():
        return True
    dimensions = threatened.any(axis=0)
    classes = there.any(axis=1) & use[:, dimensions].any(axis=1)
    arrivals, use = np.minimum(arrivals, there.sum(axis=1))[classes], use[np.ix_(classes, dimensions)]
    slack, threatened = slack[:, dimensions], threatened[:, dimensions]
    if _more_slots_than_losses(slack, threatened, use, np.maximum(own_use[dimensions], 1), arrivals):
        return True
    grain = np.gcd.reduce(use.astype(np.int64))
    needed, use = np.floor(slack / grain) + 1, use / grain
    weights = _weightings(use, arrivals)
    if len(weights) * (arrivals @ use).sum() >= EXACT_BELOW:
        return False
    least = _least_weight_to_block(needed, use, arrivals, weights)
    return bool((np.where(threatened.T[:, None], least, np.inf).min(axis=0).sum(axis=1) > MARGIN).any())


def has_plenty(slack: Floats, use: Floats, own_use: Floats, arrivals: Floats) -> bool:
    """The quickest of the tests of `stays_open`, which does not ask where the others could go."""
    everywhere = np.ones(slack.shape, dtype=np.bool_)
    return bool(len(slack)) and _more_slots_than_losses(slack, everywhere, use, np.maximum(own_use, 1), arrivals)


def _more_slots_than_losses(slack: Floats, threatened: Mask, use: Floats, slot: Floats, arrivals: Floats) -> bool:
    """Counts room in copies of the pod, and each other pod as the most copies that it could displace."""
    slots = np.where(threatened, np.floor(slack / slot) + 1, np.inf).min(axis=1)
    losses = np.minimum(np.ceil(use / slot).max(axis=1), slots.max())
    return bool(slots.sum() > losses @ arrivals)


def _weightings(use: Floats, arrivals: Floats) -> Floats:
    """Several weightings of the classes, as [W, K]. By each, all the arrivals weigh 1."""
    shares = use / (arrivals @ use)
    weights = np.vstack([np.ones(len(arrivals)), shares.sum(axis=1), shares.max(axis=1), shares.T])
    return np.asarray(weights / (weights @ arrivals)[:, None])


def _least_weight_to_block(needed: Floats, use: Floats, arrivals: Floats, weights: Floats) -> Floats:
    """The least weight that blocks each node, as [J, W, N]. `needed` [N, J] is the amount that blocks it.

    It is reckoned as if each node had the pick of all the arrivals, and pods could be split.
    """
    amounts, needed = use.T[:, None], needed.T[:, None]
    own = np.where(amounts > 0, weights, np.inf)
    order = (own / amounts).argsort(axis=2, kind="stable")
    # For each dimension and weighting, a curve of weight against amount. They lie end to end, for one interpolation.
    curves, classes = np.arange(own[..., 0].size).reshape(*own.shape[:2], 1), len(arrivals)
    taken = np.append(0, (amounts * arrivals).take(order + curves // len(weights) * classes).cumsum())
    spent = np.append(0, (weights * arrivals * (amounts > 0)).take(order + curves * classes).cumsum())
    wanted = np.minimum(needed, (arrivals @ use)[:, None, None])
    split = np.interp(wanted + taken[curves * classes], taken, spent) - spent[curves * classes]
    # Whole pods are needed, and none is lighter than the lightest.
    whole = np.ceil(needed / amounts.max(axis=2, keepdims=True)) * own.min(axis=2, keepdims=True)
    return np.asarray(np.maximum(split, whole))
