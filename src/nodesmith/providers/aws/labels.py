"""The labels and resources that Karpenter's AWS provider gives nodes. Those that classes use are in api.aws.ec2."""

from nodesmith.api import keys
from nodesmith.api.aws import ec2

PREFIX = "karpenter.k8s.aws/instance-"
TENANCY = PREFIX + "tenancy"
RESERVATION_TYPE = "karpenter.k8s.aws/capacity-reservation-type"
RESERVATION_INTERRUPTIBLE = "karpenter.k8s.aws/capacity-reservation-interruptible"
PARTITION = "karpenter.k8s.aws/placement-group-partition"
ZONE_ID = "topology.k8s.aws/zone-id"
EBS_DRIVER = "ebs.csi.aws.com"

_OF_SOME_TYPES = ("local-nvme", "ebs-bandwidth", "network-bandwidth", "category", "generation", "gpu-memory")
_OF_DEVICES = (f"{kind}-{fact}" for kind in ("gpu", "accelerator") for fact in ("name", "manufacturer", "count"))
OF_RESERVATIONS = frozenset({ec2.RESERVATION_ID, RESERVATION_TYPE, RESERVATION_INTERRUPTIBLE})
OF_PLACEMENT_GROUPS = frozenset({ec2.PLACEMENT_GROUP_ID, PARTITION})
OF_ACCOUNTS = OF_RESERVATIONS | OF_PLACEMENT_GROUPS | {ZONE_ID}
OPTIONAL = OF_ACCOUNTS | {keys.WINDOWS_BUILD, *(PREFIX + fact for fact in (*_OF_SOME_TYPES, *_OF_DEVICES))}
"""The provider's labels that a node may lack."""

ARCHITECTURES = {"x86_64": "amd64", "arm64": "arm64"}  # by EC2's names
WINDOWS_BUILDS = dict(zip(ec2.WINDOWS, ("10.0.17763", "10.0.20348", "10.0.26100"), strict=True))

# Tenancies
SHARED = "default"
DEDICATED = "dedicated"

# Resources
GPU_BY_MAKER = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu", "habana": "habana.ai/gaudi"}
NEURON = "aws.amazon.com/neuron"
NEURON_CORE = "aws.amazon.com/neuroncore"
EFA = "vpc.amazonaws.com/efa"
POD_ENI = "vpc.amazonaws.com/pod-eni"
PRIVATE_ADDRESS = "vpc.amazonaws.com/PrivateIPv4Address"
