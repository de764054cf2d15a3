"""The CustomResourceDefinitions that nodesmith ships: its own kinds, and the classes of the bundled providers."""

from nodesmith.api.crds.definitions import node_claim, node_pool
from nodesmith.api.crds.gated import capacity_buffer, node_overlay
from nodesmith.api.meta import Json
from nodesmith.providers import bundled


def manifests(provider: str | None = None, *, canary: bool = False) -> list[Json]:
    """Returns the definitions, with the class of this provider or of all. A canary needs only its classes."""
    served = {name: f.canary_kind if canary else f.class_kind for name, f in reversed(bundled.FACTORIES.items())}
    chosen = [bundled.OFFLINE[name].crd(kind) for name, kind in served.items() if kind and provider in (None, name)]
    return chosen if canary else [node_pool(), node_claim(), *chosen, node_overlay(), capacity_buffer()]
