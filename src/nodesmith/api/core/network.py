"""Services and NetworkPolicies, as far as they select pods."""

from msgspec import field

from nodesmith.api.core.selectors import LabelSelector
from nodesmith.api.meta import Object, Record


class ServiceSpec(Record, frozen=True):
    """The spec of a Service."""

    selector: dict[str, str] = field(default_factory=dict)
    external_traffic_policy: str = "Cluster"


class Service(Object, frozen=True):
    """A Kubernetes Service."""

    spec: ServiceSpec = ServiceSpec()


class PolicyPeer(Record, frozen=True):
    """The other end of a connection that a NetworkPolicy allows."""

    pod_selector: LabelSelector | None = None


class PolicyRule(Record, frozen=True):
    """An ingress or egress rule."""

    sources: tuple[PolicyPeer, ...] = field(default=(), name="from")
    to: tuple[PolicyPeer, ...] = ()


class NetworkPolicySpec(Record, frozen=True):
    """The spec of a NetworkPolicy."""

    pod_selector: LabelSelector = LabelSelector()
    ingress: tuple[PolicyRule, ...] = ()
    egress: tuple[PolicyRule, ...] = ()


class NetworkPolicy(Object, frozen=True):
    """A Kubernetes NetworkPolicy."""

    spec: NetworkPolicySpec = NetworkPolicySpec()

    @property
    def selectors(self) -> list[LabelSelector]:
        """Of the pods that it applies to, and of their peers."""
        peers = (peer for rule in (*self.spec.ingress, *self.spec.egress) for peer in (*rule.sources, *rule.to))
        return [self.spec.pod_selector, *filter(None, (peer.pod_selector for peer in peers))]
