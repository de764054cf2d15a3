"""Builders of EC2NodeClass manifests."""

DISCOVERY = {"karpenter.sh/discovery": "shop"}


def ec2_class(name="default", **spec):
    """Keywords go into the spec as they are. None takes a field out."""
    usual = {
        "role": "node",
        "amiSelectorTerms": [{"alias": "al2023@latest"}],
        "subnetSelectorTerms": [{"tags": DISCOVERY}],
        "securityGroupSelectorTerms": [{"tags": DISCOVERY}],
    }
    return {
        "apiVersion": "karpenter.k8s.aws/v1",
        "kind": "EC2NodeClass",
        "metadata": {"name": name},
        "spec": {field: value for field, value in (usual | spec).items() if value is not None},
    }


EVERY_FIELD = {
    "amiFamily": "AL2023",
    "capacityReservationSelectorTerms": [{"tags": {"a": "b"}, "ownerID": "1" * 12, "instanceMatchCriteria": "open"}],
    "placementGroupSelector": {"name": "rack"},
    "associatePublicIPAddress": False,
    "ipPrefixCount": 1,
    "userData": "echo hello",
    "tags": {"team": "shop", "empty": ""},
    "kubelet": {
        "clusterDNS": ["10.0.0.10", "10.0.0.11"],
        "maxPods": 20,
        "podsPerCore": 2,
        "systemReserved": {"cpu": "100m", "pid": "1000"},
        "kubeReserved": {"memory": "1Gi"},
        "evictionHard": {"memory.available": "5%"},
        "evictionSoft": {"nodefs.available": "500Mi"},
        "evictionSoftGracePeriod": {"nodefs.available": "1m30s"},
        "evictionMaxPodGracePeriod": 60,
        "imageGCHighThresholdPercent": 85,
        "imageGCLowThresholdPercent": 0,
        "cpuCFSQuota": False,
    },
    "blockDeviceMappings": [
        {
            "deviceName": "/dev/xvda",
            "rootVolume": True,
            "ebs": {
                "volumeSize": "100G",
                "volumeType": "gp3",
                "iops": 4000,
                "throughput": 200,
                "encrypted": True,
                "kmsKeyID": "key",
                "snapshotID": "snap-1",
                "volumeInitializationRate": 100,
                "deleteOnTermination": False,
            },
        }
    ],
    "instanceStorePolicy": "RAID0",
    "networkInterfaces": [
        {"networkCardIndex": 0, "deviceIndex": 0, "interfaceType": "interface"},
        {"networkCardIndex": 0, "deviceIndex": 1, "interfaceType": "efa-only"},
    ],
    "detailedMonitoring": True,
    "metadataOptions": {
        "httpEndpoint": "disabled",
        "httpProtocolIPv6": "enabled",
        "httpPutResponseHopLimit": 2,
        "httpTokens": "optional",
    },
    "connectionTracking": {"tcpEstablishedTimeout": 60, "udpStreamTimeout": 120, "udpTimeout": 30},
    "context": "context",
    "cpuOptions": {"nestedVirtualization": "enabled"},
}
