"""The providers that come with nodesmith, and the CRDs that it ships for them. Importing them loads no cloud's SDK."""

from nodesmith.api.crds.definitions import capacity_buffer, node_claim, node_overlay, node_pool
from nodesmith.api.meta import Json
from nodesmith.providers.aws import factory as aws
from nodesmith.providers.kwok import factory as kwok

FACTORIES = {"aws": aws.FACTORY, "kwok": kwok.FACTORY}
OFFLINE = {"aws": aws.OFFLINE, "kwok": kwok.OFFLINE}
DEFAULT = "aws"
"""It prices an input that no other provider does, and is the one that a v1beta1 pool meant if it named none."""
CLASS_KINDS = (
    *(factory.class_kind for factory in FACTORIES.values()),
    *(factory.canary_kind for factory in FACTORIES.values() if factory.canary_kind),
)


def manifests(provider: str | None = None, *, canary: bool = False) -> list[Json]:
    """Returns the definitions, with the class of this provider or of all. A canary needs only its classes."""
    served = {name: f.canary_kind if canary else f.class_kind for name, f in reversed(FACTORIES.items())}
    chosen = [OFFLINE[name].crd(kind) for name, kind in served.items() if kind and provider in (None, name)]
    return chosen if canary else [node_pool(), node_claim(), *chosen, node_overlay(), capacity_buffer()]
