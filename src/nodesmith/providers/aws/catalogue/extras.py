"""What EC2 bills with each instance of a class: its EBS volumes and its public IPv4 address."""

import math

from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import Ebs, Ec2NodeClassSpec
from nodesmith.api.core.quantity import parse_quantity

HOURS_A_MONTH = 730
PUBLIC_ADDRESS = 0.005  # dollars an hour, in every region

# Dollars a month in us-east-1.
_A_GIB = {"gp3": 0.08, "gp2": 0.10, "io1": 0.125, "io2": 0.125, "st1": 0.045, "sc1": 0.015, "standard": 0.05}
_AN_IOPS = {  # each from one number of IOPS to another
    "gp3": ((3000, math.inf, 0.005),),
    "io1": ((0, math.inf, 0.065),),
    "io2": ((0, 32_000, 0.065), (32_000, 64_000, 0.0455), (64_000, math.inf, 0.03185)),
}
_GP3_FREE_MIBPS, _A_MIBPS = 125, 0.04
_IMAGES_OWN = Ebs(volume_size="20Gi", volume_type="gp3")  # a guess: only the image knows


def disk_cost(spec: Ec2NodeClassSpec) -> float:
    """The disks' hourly cost in us-east-1. A mapping replaces the image's own disk on that device alone."""
    images = {disk.device_name: disk.ebs or _IMAGES_OWN for disk in Ec2NodeClassSpec(ami_family=spec.family).disks}
    mapped = [(disk.ebs or Ebs(), images.pop(disk.device_name, _IMAGES_OWN)) for disk in spec.disks]
    disks = [*mapped, *((own, own) for own in images.values())] or [(_IMAGES_OWN, _IMAGES_OWN)]
    return sum(_a_month(*pair) for pair in disks) / HOURS_A_MONTH


def address_cost(spec: Ec2NodeClassSpec, subnet_gives_one: bool) -> float:
    wanted = subnet_gives_one if spec.associate_public_ip_address is None else spec.associate_public_ip_address
    # EC2 gives none to an instance that starts with several interfaces that have addresses.
    several = sum(nic.interface_type != ec2.EFA_ONLY for nic in spec.network_interfaces or ()) > 1
    return PUBLIC_ADDRESS if wanted and not several else 0.0


def _a_month(ebs: Ebs, default: Ebs) -> float:
    volume_type = ebs.volume_type or default.volume_type or ""
    try:
        gib = math.ceil(parse_quantity(ebs.volume_size or default.volume_size or "0") / 2**30)
    except ValueError as error:
        raise ValueError(f"spec.blockDeviceMappings: {error}") from error
    iops = sum(rate * max(0, min(ebs.iops or 0, end) - first) for first, end, rate in _AN_IOPS.get(volume_type, ()))
    throughput = _A_MIBPS * max(0, (ebs.throughput or 0) - _GP3_FREE_MIBPS) if volume_type == "gp3" else 0
    return gib * _A_GIB.get(volume_type, _A_GIB["gp3"]) + iops + throughput
