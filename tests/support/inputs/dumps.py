"""An EKS cluster as `kubectl get -A -o json` writes it, with all the fields that planning has no use for."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import TextIO

import msgspec

from nodesmith.api import keys
from nodesmith.api.core.duration import format_time
from nodesmith.api.drift_hash import HASH_VERSION, pool_hash
from nodesmith.api.karpenter import NodePool
from nodesmith.api.meta import Json

BORN = datetime(2026, 3, 2, tzinfo=UTC)
PODS_PER_NODE = 30
SECRET = "hunter2-7f3a9"
CLASS_REF = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "general"}
_DAEMONS = ("aws-node", "kube-proxy")
_REPLICAS = 50
_SIZES = {"m5.2xlarge": (8, 30_000), "m6i.4xlarge": (16, 61_000), "c6i.4xlarge": (16, 29_000)}


def cluster(nodes: int) -> Iterator[Json]:
    """One service in ten has a PDB, one in twenty is a StatefulSet with volumes, and one in five spreads over zones."""
    per_node = PODS_PER_NODE - len(_DAEMONS)
    workers = nodes * per_node
    services = max(20, workers // _REPLICAS)
    yield from (_node_class(), _pool(), _storage_class(), *map(_daemon_set, _DAEMONS))
    yield from map(_claim, range(nodes))
    yield from map(_node, range(nodes))
    yield from (_pdb(service, len(range(service, workers, services))) for service in range(0, services, 10))
    for number in range(workers):
        if _is_stateful(number % services):
            yield from _storage(number % services, number // services, number // per_node)
    yield from (_daemon_pod(name, node) for name in _DAEMONS for node in range(nodes))
    for service in range(services):
        for number in range(service, workers, services):
            yield _service_pod(service, number // services, number // per_node)


def write_list(objects: Iterable[Json], out: TextIO, *, indented: bool = True) -> None:
    """kubectl puts `items` before `kind`."""
    out.write('{\n    "apiVersion": "v1",\n    "items": [\n')
    for number, obj in enumerate(objects):
        text = msgspec.json.format(msgspec.json.encode(obj, order="sorted"), indent=4 if indented else -1).decode()
        out.write((",\n" if number else "") + "        " + text.replace("\n", "\n        "))
    out.write('\n    ],\n    "kind": "List",\n    "metadata": {\n        "resourceVersion": ""\n    }\n}\n')


def _digest(text: object) -> str:
    return hashlib.sha256(str(text).encode()).hexdigest()


def _time(seconds: int) -> str:
    return format_time(BORN + timedelta(seconds=seconds))


def _object(api_version: str, kind: str, name: str, born: int = 0, **meta: object) -> Json:
    h = _digest((kind, name))
    uid = f"{h[:8]}-{h[8:12]}-{h[12:16]}-{h[16:20]}-{h[20:32]}"
    known = {"name": name, "uid": uid, "resourceVersion": str(int(h[:7], 16)), "creationTimestamp": _time(born)}
    return {"apiVersion": api_version, "kind": kind, "metadata": known | meta}


def _owner(api_version: str, kind: str, name: str) -> list[Json]:
    uid = _object(api_version, kind, name)["metadata"]["uid"]
    return [{"apiVersion": api_version, "kind": kind, "name": name, "uid": uid, "controller": True}]


def _conditions(types: Iterable[str], since: int, **more: object) -> list[Json]:
    return [{"type": type_, "status": "True", "lastTransitionTime": _time(since)} | more for type_ in types]


def _node_class() -> Json:
    spec = {
        "amiSelectorTerms": [{"alias": "al2023@latest"}],
        "role": "acme-nodes",
        "subnetSelectorTerms": [{"tags": {"karpenter.sh/discovery": "acme"}}],
        "securityGroupSelectorTerms": [{"tags": {"karpenter.sh/discovery": "acme"}}],
        "userData": f"echo {SECRET} > /etc/token",
        "tags": {"token": SECRET},
    }
    applied = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps({"spec": spec})}
    status = {"conditions": _conditions(["Ready"], 0)}
    return _object("karpenter.k8s.aws/v1", "EC2NodeClass", "general", annotations=applied) | {
        "spec": spec,
        "status": status,
    }


def _template() -> Json:
    requirements = [{"key": keys.CAPACITY_TYPE, "operator": "In", "values": ["on-demand"]}]
    return {"nodeClassRef": CLASS_REF, "requirements": requirements, "expireAfter": "Never"}


def _pool() -> Json:
    template = {"metadata": {"labels": {"acme.example/tier": "checkout"}}, "spec": _template()}
    spec = {"template": template, "disruption": {"consolidateAfter": "1m", "budgets": [{"nodes": "10%"}]}}
    return _object("karpenter.sh/v1", "NodePool", "general") | {"spec": spec}


def _zone(node: int) -> str:
    return "us-east-1" + "abc"[node % 3]


def _node_name(node: int) -> str:
    return f"ip-10-{node // 250}-{node % 250}-17.ec2.internal"


def _machine(node: int) -> tuple[Json, Json, str]:
    type_ = list(_SIZES)[node // 3 % len(_SIZES)]
    cpus, mebibytes = _SIZES[type_]
    labels = {keys.INSTANCE_TYPE: type_, keys.ZONE: _zone(node), keys.REGION: "us-east-1", keys.NODE_POOL: "general"}
    labels |= {keys.CAPACITY_TYPE: "on-demand", keys.ARCH: "amd64", keys.OS: "linux", "acme.example/tier": "checkout"}
    facts = {"category": type_[0], "cpu": str(cpus), "family": type_.partition(".")[0], "hypervisor": "nitro"}
    labels |= {f"karpenter.k8s.aws/instance-{name}": value for name, value in facts.items()}
    size = {"cpu": f"{cpus * 1000 - 100}m", "memory": f"{mebibytes}Mi", "pods": "58", "ephemeral-storage": "17Gi"}
    sizes = {"allocatable": size, "capacity": size | {"cpu": str(cpus)}}
    return labels | {"karpenter.k8s.aws/ec2nodeclass": "general"}, sizes, f"aws:///{_zone(node)}/i-{_digest(node)[:17]}"


def _claim(node: int) -> Json:
    labels, sizes, provider_id = _machine(node)
    stamp = {keys.POOL_HASH: _pool_hash(), keys.POOL_HASH_VERSION: HASH_VERSION}
    meta = {"labels": labels, "annotations": stamp, "ownerReferences": _owner("karpenter.sh/v1", "NodePool", "general")}
    stages = _conditions(("Launched", "Registered", "Initialized", "Ready", "Consolidatable"), node + 60)
    status = sizes | {"nodeName": _node_name(node), "providerID": provider_id, "conditions": stages}
    claim = _object("karpenter.sh/v1", "NodeClaim", f"general-{_digest(node)[:7]}", node, **meta)
    return claim | {"spec": _template(), "status": status}


@cache
def _pool_hash() -> str:
    return pool_hash(msgspec.convert(_pool(), NodePool))


def _node(node: int) -> Json:
    labels, sizes, provider_id = _machine(node)
    labels |= {keys.HOSTNAME: _node_name(node), keys.REGISTERED: "true", keys.INITIALIZED: "true"}
    images = [
        {"names": [f"images.example/app-{n}@sha256:{_digest(n)}", f"images.example/app-{n}:1.{n}"], "sizeBytes": 10**8}
        for n in range(30)
    ]
    beat = {
        "lastHeartbeatTime": _time(7 * 86_400),
        "reason": "KubeletReady",
        "message": "kubelet is posting ready status",
    }
    status = {
        "addresses": [{"type": kind, "address": _node_name(node)} for kind in ("InternalDNS", "Hostname")],
        "conditions": _conditions(["Ready"], node + 40, **beat),
        "images": images,
        "nodeInfo": dict.fromkeys(("bootID", "machineID", "systemUUID"), _digest(node)[:32]),
    }
    body = _object("v1", "Node", _node_name(node), node + 20, labels=keys.with_aliases(labels))
    return body | {"spec": {"providerID": provider_id}, "status": sizes | status}


def _namespace(service: int) -> str:
    return f"team-{service % 40}"


def _is_stateful(service: int) -> bool:
    return service % 20 == 3


def _pdb(service: int, replicas: int) -> Json:
    allowed = int(service % 100 != 0)
    health = {"currentHealthy": replicas, "desiredHealthy": replicas - allowed, "expectedPods": replicas}
    spec = {"maxUnavailable": allowed, "selector": {"matchLabels": {"app": f"service-{service}"}}}
    pdb = _object("policy/v1", "PodDisruptionBudget", f"service-{service}", namespace=_namespace(service), generation=1)
    return pdb | {"spec": spec, "status": health | {"disruptionsAllowed": allowed, "observedGeneration": 1}}


def _storage_class() -> Json:
    settings = {"provisioner": "ebs.csi.aws.com", "volumeBindingMode": "WaitForFirstConsumer"}
    return _object("storage.k8s.io/v1", "StorageClass", "gp3") | settings | {"parameters": {"key": SECRET}}


def _storage(service: int, replica: int, node: int) -> Iterator[Json]:
    name = f"data-service-{service}-{replica}"
    volume = f"pvc-{_digest(name)[:32]}"
    spec = {"accessModes": ["ReadWriteOnce"], "storageClassName": "gp3", "volumeMode": "Filesystem"}
    bound = {"status": {"phase": "Bound"}}
    done = {"pv.kubernetes.io/bind-completed": "yes"}
    claim = _object("v1", "PersistentVolumeClaim", name, namespace=_namespace(service), annotations=done)
    yield claim | bound | {"spec": spec | {"volumeName": volume, "resources": {"requests": {"storage": "20Gi"}}}}
    zone = {"matchExpressions": [{"key": keys.ZONE, "operator": "In", "values": [_zone(node)]}]}
    source = {"csi": {"driver": "ebs.csi.aws.com", "volumeHandle": f"vol-{_digest(name)[:17]}"}}
    place = {"nodeAffinity": {"required": {"nodeSelectorTerms": [zone]}}}
    yield _object("v1", "PersistentVolume", volume) | bound | {"spec": spec | source | place}


def _container(name: str, millicores: int) -> Json:
    probe = {
        "httpGet": {"path": "/healthz", "port": 8080, "scheme": "HTTP"},
        "failureThreshold": 3,
        "periodSeconds": 10,
    }
    env = [{"name": f"SETTING_NUMBER_{n}", "value": f"https://backend-{n}.example/{SECRET}"} for n in range(14)]
    return {
        "name": name,
        "image": f"images.example/{name}:1.42.0",
        "imagePullPolicy": "IfNotPresent",
        "command": ["/bin/serve", f"--token={SECRET}"],
        "env": env,
        "ports": [{"containerPort": 8080, "name": "http", "protocol": "TCP"}],
        "resources": {"requests": {"cpu": f"{millicores}m", "memory": "256Mi"}, "limits": {"memory": "512Mi"}},
        "livenessProbe": probe,
        "readinessProbe": probe,
        "terminationMessagePath": "/dev/termination-log",
        "terminationMessagePolicy": "File",
    }


def _daemon_spec(name: str) -> Json:
    return {"containers": [_container(name, 50)], "tolerations": [{"operator": "Exists"}]}


def _daemon_set(name: str) -> Json:
    template = {"metadata": {"labels": {"k8s-app": name}}, "spec": _daemon_spec(name)}
    spec = {"selector": {"matchLabels": {"k8s-app": name}}, "template": template}
    return _object("apps/v1", "DaemonSet", name, namespace="kube-system") | {"spec": spec}


def _daemon_pod(name: str, node: int) -> Json:
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [_node_name(node)]}]}
    tied = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    meta = {
        "namespace": "kube-system",
        "labels": {"k8s-app": name},
        "ownerReferences": _owner("apps/v1", "DaemonSet", name),
    }
    return _pod(f"{name}-{_digest(node)[:7]}", node, node + 30, meta, _daemon_spec(name) | {"affinity": tied})


def _service_pod(service: int, replica: int, node: int) -> Json:
    app, revision = f"service-{service}", _digest(service)[:10]
    spec: Json = {"containers": [_container(app, 40 + service % 30 * 10), _container("proxy", 20)]}
    if service % 5 == 1:
        spread = {"topologyKey": keys.ZONE, "maxSkew": 5, "whenUnsatisfiable": "DoNotSchedule"}
        spec["topologySpreadConstraints"] = [spread | {"labelSelector": {"matchLabels": {"app": app}}}]
    labels = {"app": app, "app.kubernetes.io/version": "1.42.0", "app.kubernetes.io/managed-by": "Helm"}
    if _is_stateful(service):
        name, owner = f"{app}-{replica}", _owner("apps/v1", "StatefulSet", app)
        labels |= {"statefulset.kubernetes.io/pod-name": name, "controller-revision-hash": revision}
        spec["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": f"data-{name}"}}]
    else:
        name, owner = (
            f"{app}-{revision}-{_digest((app, replica))[:6]}",
            _owner("apps/v1", "ReplicaSet", f"{app}-{revision}"),
        )
        labels["pod-template-hash"] = revision
    notes = {"checksum/config": _digest(app), "prometheus.io/scrape": "true", "vault.example/token": SECRET}
    meta = {"namespace": _namespace(service), "labels": labels, "annotations": notes, "ownerReferences": owner}
    return _pod(name, node, 10_000 + (service * 131 + replica * 17) % 500_000, meta, spec)


def _pod(name: str, node: int, born: int, meta: Json, spec: Json) -> Json:
    sources = [
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"items": [{"key": "ca.crt", "path": "ca.crt"}], "name": "kube-root-ca.crt"}},
        {"downwardAPI": {"items": [{"fieldRef": {"fieldPath": "metadata.namespace"}, "path": "namespace"}]}},
    ]
    access = {"name": f"kube-api-access-{_digest(name)[:5]}", "projected": {"defaultMode": 420, "sources": sources}}
    mount = {"mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "name": access["name"], "readOnly": True}
    spec = spec | {"containers": [container | {"volumeMounts": [mount]} for container in spec["containers"]]}
    patient = [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
        for key in (keys.NOT_READY, keys.UNREACHABLE)
    ]
    defaults = {"dnsPolicy": "ClusterFirst", "restartPolicy": "Always", "serviceAccountName": "default", "priority": 0}
    spec = defaults | {"tolerations": patient} | spec | {"volumes": [*spec.get("volumes", ()), access]}
    stages = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    status = {
        "phase": "Running",
        "qosClass": "Burstable",
        "startTime": _time(born),
        "conditions": _conditions(stages, born + 2, lastProbeTime=None),
        "containerStatuses": [_container_status(container, name, born) for container in spec["containers"]],
    }
    return _object("v1", "Pod", name, born, **meta) | {"spec": spec | {"nodeName": _node_name(node)}, "status": status}


def _container_status(container: Json, pod: str, born: int) -> Json:
    return {part: container[part] for part in ("name", "image", "resources", "volumeMounts")} | {
        "allocatedResources": container["resources"]["requests"],
        "containerID": f"containerd://{_digest(pod)}",
        "imageID": f"{container['image']}@sha256:{_digest(container['image'])}",
        "lastState": {},
        "ready": True,
        "restartCount": 0,
        "started": True,
        "state": {"running": {"startedAt": _time(born + 1)}},
    }
