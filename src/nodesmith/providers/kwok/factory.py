"""The entry point of `--provider kwok`, and its offline part."""

from typing import cast

from nodesmith.api import keys
from nodesmith.api.crds.definitions import kwok_node_class
from nodesmith.api.karpenter import KwokNodeClass, NodeClass
from nodesmith.api.kinds import CANARY_KWOK_NODE_CLASS, KWOK_NODE_CLASS, Kind
from nodesmith.api.meta import Json
from nodesmith.providers.host import Host, ProviderFactory
from nodesmith.providers.kwok.catalogue import LABEL_PREFIX, builtin_types
from nodesmith.providers.offline import CatalogueRequest, OfflineProvider, ProviderCatalogue
from nodesmith.providers.port import Provider


class KwokOffline(OfflineProvider):
    """kwok's made-up instance types, for an input that names one of them, their zones or their labels."""

    label_prefixes = (LABEL_PREFIX,)

    def catalogue(self, request: CatalogueRequest) -> ProviderCatalogue | None:
        types, asked = builtin_types(), request.pool_requirements()
        named = request.label_values(keys.INSTANCE_TYPE) | {value for r in asked for value in r.values}
        ours = {name for type_ in types for name in (type_.name, *(o.zone for o in type_.offerings))}
        if named & ours or any(r.key.startswith(LABEL_PREFIX) for r in asked):
            return ProviderCatalogue(types, "the made-up prices of kwok's instance types, which the input names")
        return None

    def for_snapshot(self, node_class: NodeClass) -> NodeClass:
        return node_class

    def crd(self, kind: Kind[NodeClass]) -> Json:
        return kwok_node_class(cast("Kind[KwokNodeClass]", kind))


def _build(host: Host) -> Provider:
    from nodesmith.providers.kwok.provider import KwokProvider

    types = host.flags.instance_types or builtin_types()
    return KwokProvider(host.api, host.clock, types, host.log, host.class_kind, host.flags.dry_run)


OFFLINE = KwokOffline()
FACTORY = ProviderFactory(_build, KWOK_NODE_CLASS, CANARY_KWOK_NODE_CLASS, OFFLINE)
