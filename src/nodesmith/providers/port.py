"""What the controllers need from a cloud."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol

from nodesmith.api.core.quantity import Resources
from nodesmith.api.karpenter import NodeClaim, NodeClass
from nodesmith.api.kinds import Kind
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import InstanceType, OfferingKey


class ProviderError(Exception):
    """A failed call, which may be tried again. A launch may still have happened."""


class InsufficientCapacity(ProviderError):
    """Nothing that the claim allows can be had now, and nothing was launched."""

    def __init__(self, message: str, refused: Sequence[OfferingKey] = ()) -> None:
        super().__init__(message)
        self.refused = refused


class Throttled(ProviderError):
    """The cloud's rate limit allows no more now. The caller waits for its turn, which is no failure."""


@dataclass(frozen=True)
class Instance:
    """A machine that a provider has launched."""

    provider_id: str
    claim_uid: str
    """The claim that it was launched for, or empty if the provider cannot tell."""
    launched_at: datetime
    labels: Mapping[str, str]
    capacity: Resources
    allocatable: Resources
    image_id: str = ""
    refused: Sequence[OfferingKey] = ()
    """Cheaper offerings that turned out to have no capacity during the launch."""
    annotations: Mapping[str, str] = field(default_factory=dict)
    """Written on the claim before its providerID is, such as the hash of its class."""


class Provider(Protocol):
    """A cloud, as the controllers use it."""

    @property
    def name(self) -> str: ...

    @property
    def class_kind(self) -> Kind[NodeClass]:
        """The kind of node class that it serves. Pools and claims of any other are another controller's."""

    async def run(self) -> None:
        """Does the provider's own background work, until it is cancelled or there is none."""

    def instance_types(self, node_class: NodeClass) -> Sequence[InstanceType]:
        """Returns the catalogue as last read. It is the same object for as long as nothing in it has changed."""

    def drift(self, claim: NodeClaim, node_class: NodeClass) -> Reason | None:
        """Returns why the claim's instance is not what its class would launch now, such as an old image.

        It is asked often, so it answers from what was last read. Not knowing is no drift. The code is CamelCase.
        """

    async def launch(self, claim: NodeClaim, node_class: NodeClass, avoid: Set[OfferingKey]) -> Instance:
        """Launches the cheapest offering that the claim allows, other than those to avoid.

        Asked again for the same claim, even after a restart, it returns the same instance.
        """

    async def terminate(self, provider_id: str) -> bool:
        """Starts to terminate the instance. Returns True once it is gone."""

    async def instances(self) -> Sequence[Instance]:
        """Returns every instance of this cluster's that is not gone. A partial answer is a ProviderError."""
