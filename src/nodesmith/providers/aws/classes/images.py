"""Which image an instance type gets, and where AWS publishes the images of each alias."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.core.selectors import Requirement, one_of, satisfied
from nodesmith.api.meta import Json
from nodesmith.providers.aws.classes.discovered import UnusableClass
from nodesmith.providers.aws.labels import ARCHITECTURES, WINDOWS_BUILDS

Variant = tuple[Requirement, ...]
"""The instance types that an image is made for, apart from their architecture."""

STANDARD = (Requirement(ec2.GPU_COUNT, "DoesNotExist"), Requirement(ec2.ACCELERATOR_COUNT, "DoesNotExist"))
NVIDIA = (Requirement(ec2.GPU_COUNT, "Exists"),)
NEURON = (Requirement(ec2.ACCELERATOR_COUNT, "Exists"),)
ANY: Variant = ()

_LAST_WITH_AL2, _FIRST_WITH_WINDOWS_2025 = 32, 35
_unsupported = partial(UnusableClass, "UnsupportedAlias")


def image_for(node_class: ec2.Ec2NodeClass, type_labels: Mapping[str, str]) -> ec2.Ami | None:
    return next((ami for ami in node_class.status.amis if satisfied(ami.requirements, type_labels)), None)


def alias_parameters(alias: str, kubernetes: str) -> dict[str, Sequence[Variant]]:
    """The SSM parameters that may hold an alias's images. `kubernetes` is a minor version, such as 1.34."""
    name, _, release = alias.partition("@")
    family, minor = ec2.FAMILY_BY_ALIAS[name], int(kubernetes.split(".")[1])
    if family == ec2.AL2 and minor > _LAST_WITH_AL2:
        raise _unsupported(f"{alias} has no images for Kubernetes {kubernetes}; use al2023 instead")
    if family == ec2.WINDOWS[-1] and minor < _FIRST_WITH_WINDOWS_2025:
        raise _unsupported(f"{alias} needs Kubernetes 1.{_FIRST_WITH_WINDOWS_2025}, not {kubernetes}")
    if family in ec2.WINDOWS:
        folders = _windows(family, kubernetes)
    else:
        folders = {ec2.AL2: _al2, ec2.AL2023: _al2023, ec2.BOTTLEROCKET: _bottlerocket}[family](release, kubernetes)
    return {f"/aws/service/{folder}/image_id": variants for folder, variants in folders.items()}


def _al2023(release: str, kubernetes: str) -> dict[str, Sequence[Variant]]:
    variants = {"standard": STANDARD, "nvidia": NVIDIA, "neuron": NEURON}
    return {
        f"eks/optimized-ami/{kubernetes}/amazon-linux-2023/{arch}/{name}/"
        + _build(f"amazon-eks-node-al2023-{arch}-{name}-{kubernetes}", release): [variant]
        for arch in ARCHITECTURES
        for name, variant in variants.items()
        if (arch, name) != ("arm64", "neuron")
    }


def _al2(release: str, kubernetes: str) -> dict[str, Sequence[Variant]]:
    flavours: dict[str, list[Variant]] = {"": [STANDARD], "-arm64": [STANDARD], "-gpu": [NVIDIA, NEURON]}
    return {
        f"eks/optimized-ami/{kubernetes}/amazon-linux-2{flavour}/"
        + _build(f"amazon-eks{flavour}-node-{kubernetes}", release): variants
        for flavour, variants in flavours.items()
    }


def _build(series: str, release: str) -> str:
    return "recommended" if release == ec2.LATEST else f"{series}-{release}"


def _bottlerocket(release: str, kubernetes: str) -> dict[str, Sequence[Variant]]:
    flavours: dict[str, list[Variant]] = {
        "/x86_64": [STANDARD, NEURON],
        "/arm64": [STANDARD],
        "-nvidia/x86_64": [NVIDIA],
        "-nvidia/arm64": [NVIDIA],
    }
    series = f"bottlerocket/aws-k8s-{kubernetes}"
    return {f"{series}{flavour}/{release.removeprefix('v')}": variants for flavour, variants in flavours.items()}


def _windows(family: str, kubernetes: str) -> dict[str, Sequence[Variant]]:
    variant = one_of(keys.OS, "windows"), one_of(keys.WINDOWS_BUILD, WINDOWS_BUILDS[family])
    return {f"ami-windows-latest/Windows_Server-{family[-4:]}-English-Core-EKS_Optimized-{kubernetes}": [variant]}


def best_images(found: Iterable[tuple[Json, Variant]], now: datetime) -> tuple[ec2.Ami, ...]:
    """The best image for each architecture and variant, newest first. A deprecated one is a last resort."""

    def merit(image: Json) -> tuple[bool, float, str]:
        return not _deprecated(image, now), _created(image), image.get("Name", "")

    rivals: dict[Variant, list[Json]] = {}
    for image, variant in found:
        if arch := ARCHITECTURES.get(image.get("Architecture", "")):
            # In Karpenter's order, so that a takeover rewrites nothing.
            needs = sorted((one_of(keys.ARCH, arch), *variant), key=lambda need: (len(need.key), need.key))
            rivals.setdefault(tuple(needs), []).append(image)
    best = [(max(images, key=merit), needs) for needs, images in rivals.items()]
    best.sort(key=lambda entry: (-_created(entry[0]), entry[0]["ImageId"]))
    return tuple(ec2.Ami(i["ImageId"], needs, i.get("Name", ""), _deprecated(i, now)) for i, needs in best)


def _created(image: Json) -> float:
    return int(datetime.fromisoformat(image["CreationDate"]).timestamp()) if image.get("CreationDate") else 0


def _deprecated(image: Json, now: datetime) -> bool:
    return bool(image.get("DeprecationTime")) and datetime.fromisoformat(image["DeprecationTime"]) <= now
