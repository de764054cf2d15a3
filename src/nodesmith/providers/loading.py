"""Finds providers by their entry points."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.metadata import entry_points

from nodesmith.api.karpenter import NodeClass
from nodesmith.api.kinds import Kind
from nodesmith.files.errors import InputError
from nodesmith.kube.port import ApiError
from nodesmith.providers.host import Flags, ProviderFactory

GROUP = "nodesmith.providers"


async def _no_version() -> str:
    raise ApiError("the version of Kubernetes is not known")


@dataclass(frozen=True)
class ProviderChoice:
    """A provider that is yet to be built."""

    factory: ProviderFactory
    flags: Flags
    kubernetes_version: Callable[[], Awaitable[str]] = _no_version

    @property
    def class_kind(self) -> Kind[NodeClass]:
        if not self.flags.canary:
            return self.factory.class_kind
        if self.factory.canary_kind is None:
            raise InputError("--canary: this provider has no node class for a canary")
        return self.factory.canary_kind


def load_factory(name: str) -> ProviderFactory:
    """Raises InputError."""
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        raise InputError(f"--provider: {name!r} is not one of {', '.join(sorted(installed.names))}")
    entry = installed[name]
    try:
        factory = entry.load()
    except ModuleNotFoundError as error:
        has_extra = entry.dist and name in entry.dist.metadata.get_all("Provides-Extra", ())
        # By its path: on an index, the package's name may be somebody else's.
        fix = (
            f": in the source folder of {entry.dist.name}, run pip install '.[{name}]'"
            if entry.dist and has_extra
            else ""
        )
        raise InputError(f"--provider {name} needs the module {error.name}, which is not installed{fix}") from None
    if not isinstance(factory, ProviderFactory):
        raise InputError(f"--provider {name}: {entry.value} is not a ProviderFactory")
    return factory
