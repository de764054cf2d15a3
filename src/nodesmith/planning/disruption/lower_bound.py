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
    """A quick lower bound on the price of new nodes for some pods, which rules most replacements out."""

    def __init__(self, options: LaunchOptions) -> None:
        self._options = options
        self._offering_groups: dict[PodClass, tuple[OfferingGroup, ...]] = {}
        self._shared: dict[tuple[OfferingGroup, ...], tuple[OfferingGroup, ...]] = {}
        self._needs: dict[PodClass, Floats] = {}
        self._offers: dict[frozenset[OfferingGroup], tuple[Floats, Floats, Floats]] = {}

    def of(self, pods: Mapping[PodClass, int], to_beat: float) -> tuple[float, float]:
        """Returns the bound for one node, and for several that each cost under `to_beat`; 0 if no offering suits."""
        offering_groups = frozenset().union(*{id(own): own for own in map(self._offerings_for, pods)}.values())
        if not offering_groups:
            return 0.0, 0.0
        if offering_groups not in self._offers:
            self._offers[offering_groups] = _offers(
                [offerings for offerings in self._options.offering_groups if offerings in offering_groups]
            )
        room, price, rates = self._offers[offering_groups]
        needs = np.array([self._needs[cls] for cls in pods])
        load, rate = np.fromiter(pods.values(), np.float64) @ needs, rates[max(int(price.searchsorted(to_beat)) - 1, 0)]
        short = np.maximum(load[:, None] - room, 0)
        on_one = price[~short.any(axis=0)].min(initial=math.inf)
        # Some node must hold the largest pod, and others whatever that one has no room for.
        holds_largest = (room >= needs[int((needs @ rate.sum(axis=0)).argmax())][:, None]).all(axis=0)
        on_several = price + np.maximum((rate @ short).max(axis=0), price[0])
        return float(on_one), float(on_several[holds_largest].min(initial=math.inf))

    def _offerings_for(self, cls: PodClass) -> tuple[OfferingGroup, ...]:
        if cls not in self._offering_groups:
            own = tuple(
                offerings for offerings in self._options.suitable(cls, cls.needs.required) if len(offerings.frontier)
            )
            self._offering_groups[cls], self._needs[cls] = self._shared.setdefault(own, own), self._options.need(cls)
        return self._offering_groups[cls]


def _offers(offering_groups: list[OfferingGroup]) -> tuple[Floats, Floats, Floats]:
    """Returns the room [resources, offers], the prices, cheapest first, and each offer's rates for the resources.

    At those rates, for each resource alone and for mixes, neither it nor any cheaper offer is a bargain.
    """
    room = np.concatenate([offerings.room[offerings.frontier] for offerings in offering_groups])
    price = np.concatenate([offerings.price[offerings.frontier] for offerings in offering_groups])
    room, price = room[order := undominated(price, room)], price[order]
    mixes = np.zeros((len(_MIB_PER_MILLICORE), room.shape[1]))
    mixes[:, 0], mixes[:, 1] = 1, 1 / (_MIB_PER_MILLICORE * 2**20)
    weights = np.vstack([np.eye(room.shape[1]), mixes])
    best_value = np.maximum.accumulate(room @ weights.T / price.clip(1e-9)[:, None]).clip(1e-9)
    return np.ascontiguousarray(room.T), price, weights / best_value[:, :, None]
