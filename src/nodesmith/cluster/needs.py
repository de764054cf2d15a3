"""What a pod needs of a node and of its neighbours, in a form that is equal for equal needs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.core.selectors import Requirement, satisfied
from nodesmith.api.core.taints import PREFER_NO_SCHEDULE, Taint, Toleration, tolerated

NODE_NAME = "(node name)"  # stands among a node's labels for `matchFields`; no real label can have this key

Term = tuple[Requirement, ...]


class HashedValue(Struct, frozen=True, gc=False, cache_hash=True):
    """The base of the immutable values here, which cache their hash and so are cheap to use as keys."""


class NodeFilter(HashedValue, frozen=True):
    """A node selector, which passes a node that satisfies any one of its terms."""

    source: str
    terms: tuple[Term, ...]

    def passes(self, labels: Mapping[str, str]) -> bool:
        return any(satisfied(term, labels) for term in self.terms)

    def __str__(self) -> str:
        return " or ".join(" and ".join(map(str, term)) for term in self.terms) or "no terms"


class HostPort(HashedValue, frozen=True):
    """A port that a pod takes on its host."""

    port: int
    protocol: str
    address: str
    """Empty for every address."""
    daemon_set: str = ""
    """The key of the DaemonSet whose pod takes it, if any."""

    def clashes_with(self, other: "HostPort") -> bool:
        same_address = self.address == other.address or not self.address or not other.address
        return self.port == other.port and self.protocol == other.protocol and same_address


class PodIdentity(HashedValue, frozen=True):
    """A pod as selectors see it."""

    namespace: str
    namespace_labels: tuple[tuple[str, str], ...]
    labels: tuple[tuple[str, str], ...]
    terminating: bool


class PodSelector(HashedValue, frozen=True):
    """A selector of pods, by their labels and namespaces."""

    labels: Term | None
    """None matches no pod."""
    namespaces: tuple[str, ...]
    namespace_labels: Term | None = None
    repels: bool = False
    """Whether it is an anti-affinity's, with a namespace selector."""

    def matches(self, pod: PodIdentity) -> bool:
        if self.labels is None or not satisfied(self.labels, dict(pod.labels)):
            return False
        if pod.namespace in self.namespaces:
            return True
        return self.namespace_labels is not None and satisfied(self.namespace_labels, dict(pod.namespace_labels))

    def finds(self, pod: PodIdentity) -> bool:
        """Whether it matches as the term of a pod that is being scheduled, rather than of one that is bound.

        kube-scheduler 1.34 then takes a namespace selector that needs no label, such as NotIn, to mean every namespace.
        Older ones do not, so this takes the reading that allows fewer nodes.
        """
        return self.matches(pod) or (self.repels and self.matches(replace(pod, namespace_labels=())))

    def __str__(self) -> str:
        return "nothing" if self.labels is None else " and ".join(map(str, self.labels)) or "any labels"


class SpreadScope(HashedValue, frozen=True):
    """The nodes that a spread takes into account."""

    keys: tuple[str, ...]
    filters: tuple[NodeFilter, ...]
    tolerations: tuple[Toleration, ...] | None
    """None where taints do not matter."""


class DomainCountQuery(HashedValue, frozen=True):
    """A question that affinity and spread ask: how many pods that match all of `matches` each domain of `key` has."""

    key: str
    matches: tuple[PodSelector, ...]
    scope: SpreadScope | None = None
    """Only a spread has one."""

    @property
    def per_host(self) -> bool:
        return self.key == keys.HOSTNAME

    def selects(self, pod: PodIdentity) -> bool:
        return all(match.matches(pod) for match in self.matches)

    def counts(self, pod: PodIdentity) -> bool:
        # A spread overlooks terminating pods, and counts nothing at all under an empty selector.
        if self.scope is not None and (pod.terminating or not self.matches[0].labels):
            return False
        return all(match.finds(pod) for match in self.matches)

    @lru_cache(maxsize=4096)  # noqa: B019 - a search words the same refusal for thousands of nodes
    def __str__(self) -> str:
        return "pods with " + " and ".join(map(str, self.matches))


class Spread(HashedValue, frozen=True):
    """A topology spread constraint."""

    query: DomainCountQuery
    max_skew: int
    min_domains: int


class Constraints(HashedValue, frozen=True):
    """A set of scheduling rules: node filters, pod affinity, pod anti-affinity and topology spread."""

    filters: tuple[NodeFilter, ...] = ()
    affinity: tuple[tuple[DomainCountQuery, ...], ...] = ()
    """The queries of one group are met by the same pods."""
    anti_affinity: tuple[DomainCountQuery, ...] = ()
    spreads: tuple[Spread, ...] = ()
    heeds_soft_taints: bool = False

    def __add__(self, other: "Constraints") -> "Constraints":
        return Constraints(
            self.filters + other.filters,
            self.affinity + other.affinity,
            self.anti_affinity + other.anti_affinity,
            self.spreads + other.spreads,
            self.heeds_soft_taints or other.heeds_soft_taints,
        )

    def queries(self) -> Iterator[DomainCountQuery]:
        for group in self.affinity:
            yield from group
        yield from self.anti_affinity
        yield from (spread.query for spread in self.spreads)

    def wide_keys(self) -> list[str]:
        """The topology keys of its rules, but for the hostname."""
        return [query.key for query in self.queries() if not query.per_host]


class PodNeeds(HashedValue, frozen=True):
    """All that scheduling reads from a pod's spec: requests, tolerations, host ports, and its rules and preferences."""

    requests: tuple[tuple[str, int], ...]
    tolerations: tuple[Toleration, ...] = ()
    ports: tuple[HostPort, ...] = ()
    required: Constraints = Constraints()
    first_choices: tuple[NodeFilter, ...] = ()
    """Single terms of the required node affinity, to be tried in order before any of them will do."""
    preferences: tuple[Constraints, ...] = ()
    """In the order in which they are given up. Of those for nodes, only the first that is left applies."""

    def queries(self) -> Iterator[DomainCountQuery]:
        for constraints in (self.required, *self.preferences):
            yield from constraints.queries()


def tolerates_all(tolerations: Sequence[Toleration], taints: Iterable[Taint]) -> bool:
    """Whether none of the taints keeps such a pod off a node. PreferNoSchedule never does."""
    return all(taint.effect == PREFER_NO_SCHEDULE or tolerated(taint, tolerations) for taint in taints)
