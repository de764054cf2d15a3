"""Can a crowd of pods, placed by an adversary, leave one more pod without a node?

A node is blocked once the crowd uses more than its slack in any one dimension: a resource, or a rule such as
anti-affinity that is counted like one. Give each pod a weight. If blocking every node takes more weight than the
whole crowd has, some node stays open. Any weights are sound, so a few that suit different layouts are tried.
"""

import numpy as np

from nodesmith.cluster.offerings import Floats, Mask

MARGIN = 1 + 1e-9
EXACT_BELOW = 2**53  # a larger sum of amounts is rounded, and proves nothing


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
    classes = there.any(axis=1) & use[:, dimensions].any(axis=1)
    crowd, use = np.minimum(crowd, there.sum(axis=1))[classes], use[np.ix_(classes, dimensions)]
    slack, threatened = slack[:, dimensions], threatened[:, dimensions]
    if _more_slots_than_losses(slack, threatened, use, np.maximum(own_use[dimensions], 1), crowd):
        return True
    grain = np.gcd.reduce(use.astype(np.int64))
    needed, use = np.floor(slack / grain) + 1, use / grain
    weights = _weightings(use, crowd)
    if len(weights) * (crowd @ use).sum() >= EXACT_BELOW:
        return False
    least = _least_weight_to_block(needed, use, crowd, weights)
    return bool((np.where(threatened.T[:, None], least, np.inf).min(axis=0).sum(axis=1) > MARGIN).any())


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
    """[W, K] By each, the whole crowd weighs 1."""
    shares = use / (crowd @ use)
    weights = np.vstack([np.ones(len(crowd)), shares.sum(axis=1), shares.max(axis=1), shares.T])
    return np.asarray(weights / (weights @ crowd)[:, None])


def _least_weight_to_block(needed: Floats, use: Floats, crowd: Floats, weights: Floats) -> Floats:
    """[J, W, N] As if each node had the pick of the whole crowd, and pods could be split. `needed` [N, J] blocks it."""
    amounts, needed = use.T[:, None], needed.T[:, None]
    own = np.where(amounts > 0, weights, np.inf)
    order = (own / amounts).argsort(axis=2, kind="stable")
    # For each dimension and weighting, a curve of weight against amount. They lie end to end, for one interpolation.
    curves, classes = np.arange(own[..., 0].size).reshape(*own.shape[:2], 1), len(crowd)
    taken = np.append(0, (amounts * crowd).take(order + curves // len(weights) * classes).cumsum())
    spent = np.append(0, (weights * crowd * (amounts > 0)).take(order + curves * classes).cumsum())
    wanted = np.minimum(needed, (crowd @ use)[:, None, None])
    split = np.interp(wanted + taken[curves * classes], taken, spent) - spent[curves * classes]
    # Whole pods are needed, and none is lighter than the lightest.
    whole = np.ceil(needed / amounts.max(axis=2, keepdims=True)) * own.min(axis=2, keepdims=True)
    return np.asarray(np.maximum(split, whole))
