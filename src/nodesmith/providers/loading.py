"""Finds providers by their entry points."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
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
    """Returns the factory of that name, ready to build. Raises InputError."""
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        raise InputError(f"--provider: {name!r} is not one of {', '.join(sorted(installed.names))}")
    entry = installed[name]
    try:
        factory = entry.load()
        for module in factory.imports if isinstance(factory, ProviderFactory) else ():
            import_module(module)
    except ModuleNotFoundError as error:
        fix = ""
        if entry.dist and name in entry.dist.metadata.get_all("Provides-Extra", ()):
            # By its path: on an index, the package's name may be somebody else's.
            fix = f": in the source folder of {entry.dist.name}, run pip install '.[{name}]'"
        raise InputError(f"--provider {name} needs the module {error.name}, which is not installed{fix}") from None
    if not isinstance(factory, ProviderFactory):
        raise InputError(f"--provider {name}: {entry.value} is not a ProviderFactory")
    return factory


def installed_factories(warn: Callable[[str], None]) -> Iterator[ProviderFactory]:
    """Yields the factory of each installed provider that can be imported, without its `imports`."""
    for entry in entry_points(group=GROUP):
        try:
            factory = entry.load()
        except Exception as error:  # the input may have nothing to do with this provider
            warn(f"the provider {entry.name} cannot be loaded, so it is not asked: {error}")
        else:
            if isinstance(factory, ProviderFactory):
                yield factory
