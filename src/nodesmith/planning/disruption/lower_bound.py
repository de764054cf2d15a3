"""What new nodes for some pods would cost at the very least."""

import math
from collections.abc import Mapping

import numpy as np

from nodesmith.cluster.offerings import Floats
from nodesmith.cluster.state import PodClass
from nodesmith.planning.launch.offering_groups import OfferingGroup
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.packing.problem import undominated

_MIB_PER_MILLICORE = np.geomspace(0.5, 64, 15)


class CostLowerBound:
    def __init__(self, store: LaunchOptions) -> None:
        self._store = store
        self._sites: dict[PodClass, tuple[OfferingGroup, ...]] = {}
        self._shared: dict[tuple[OfferingGroup, ...], tuple[OfferingGroup, ...]] = {}
        self._needs: dict[PodClass, Floats] = {}
        self._offers: dict[frozenset[OfferingGroup], tuple[Floats, Floats, Floats]] = {}

    def of(self, pods: Mapping[PodClass, int], to_beat: float) -> tuple[float, float]:
        """On one node, and on several that each cost less than `to_beat`. Both are 0 if nothing is sold for any pod."""
        sites = frozenset().union(*{id(own): own for own in map(self._sites_for, pods)}.values())
        if not sites:
            return 0.0, 0.0
        if sites not in self._offers:
            self._offers[sites] = _offers([site for site in self._store.sites if site in sites])
        room, price, rates = self._offers[sites]
        needs = np.array([self._needs[cls] for cls in pods])
        load, rate = np.fromiter(pods.values(), np.float64) @ needs, rates[max(int(price.searchsorted(to_beat)) - 1, 0)]
        short = np.maximum(load[:, None] - room, 0)
        on_one = price[~short.any(axis=0)].min(initial=math.inf)
        # Some node must hold the largest pod, and others whatever that one has no room for.
        holds_largest = (room >= needs[int((needs @ rate.sum(axis=0)).argmax())][:, None]).all(axis=0)
        on_several = price + np.maximum((rate @ short).max(axis=0), price[0])
        return float(on_one), float(on_several[holds_largest].min(initial=math.inf))

    def _sites_for(self, cls: PodClass) -> tuple[OfferingGroup, ...]:
        if cls not in self._sites:
            own = tuple(site for site in self._store.suitable(cls, cls.needs.required) if len(site.frontier))
            self._sites[cls], self._needs[cls] = self._shared.setdefault(own, own), self._store.need(cls)
        return self._sites[cls]


def _offers(sites: list[OfferingGroup]) -> tuple[Floats, Floats, Floats]:
    """The room [resources, offers] and prices, cheapest first, and for each offer some rates for the resources.

    At those rates, for each resource alone and for mixes, neither it nor any cheaper offer is a bargain.
    """
    room = np.concatenate([site.room[site.frontier] for site in sites])
    price = np.concatenate([site.price[site.frontier] for site in sites])
    room, price = room[order := undominated(price, room)], price[order]
    mixes = np.zeros((len(_MIB_PER_MILLICORE), room.shape[1]))
    mixes[:, 0], mixes[:, 1] = 1, 1 / (_MIB_PER_MILLICORE * 2**20)
    weights = np.vstack([np.eye(room.shape[1]), mixes])
    best_value = np.maximum.accumulate(room @ weights.T / price.clip(1e-9)[:, None]).clip(1e-9)
    return np.ascontiguousarray(room.T), price, weights / best_value[:, :, None]
