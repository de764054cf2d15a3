"""Builders of manifests, as plain dicts, and the small catalogue that most tests share."""

import msgspec

from nodesmith.api import keys
from nodesmith.cluster.catalogue import InstanceType, Offering

ZONES = ("za", "zb", "zc")
PRICES = {"s2": 0.10, "s4": 0.19, "s8": 0.36, "s16": 0.70}
CLASS_REF = {"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass", "name": "default"}
GIB = 2**30
EVERY_SAVING = {"eviction-price": "0"}
"""The settings of a pool in a test of mechanics, whose saving is too small to go at once at the default price."""


def typed(kind, manifest):
    return msgspec.convert(manifest, kind.type)


def instance_type(name, cpu, gib, price, *, zones=ZONES, spot=None, labels=None, pods=110, extended=None):
    """Its capacity and allocatable are equal. `spot` is a spot price, if it has one."""
    size = {"cpu": int(cpu * 1000), "memory": int(gib * GIB), "pods": pods, "ephemeral-storage": 20 * GIB}
    size |= extended or {}
    markets = {keys.ON_DEMAND: price} | ({keys.SPOT: spot} if spot else {})
    offerings = tuple(Offering(zone, market, cost) for market, cost in markets.items() for zone in zones)
    return InstanceType(name, {keys.ARCH: "amd64", keys.OS: "linux"} | (labels or {}), size, size, offerings)


def small_catalogue():
    """s2, s4, s8 and s16: that many CPUs, with 4Gi for each."""
    return tuple(instance_type(name, int(name[1:]), 4 * int(name[1:]), price) for name, price in PRICES.items())


def among(key, *values, **more):
    return {"key": key, "operator": "In", "values": list(values), **more}


def node_class(name="default", delay="0s"):
    return {
        "apiVersion": "karpenter.kwok.sh/v1alpha1",
        "kind": "KWOKNodeClass",
        "metadata": {"name": name},
        "spec": {"nodeRegistrationDelay": delay},
    }


def pool(name="default", *requirements, after="30s", budgets=None, labels=None, settings=None, template=None, **spec):
    """`template` adds to the template's spec, and other keywords to the pool's."""
    annotations = {keys.OWN_PREFIX + key: value for key, value in (settings or {}).items()}
    claim_spec = {"nodeClassRef": CLASS_REF, "expireAfter": "Never", "requirements": list(requirements)}
    return {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {
            "template": {"spec": claim_spec | (template or {})} | ({"metadata": {"labels": labels}} if labels else {}),
            "disruption": {"consolidateAfter": after, "budgets": budgets or [{"nodes": "100%"}]},
            **spec,
        },
    }


def pod_template(app, cpu="100m", memory="128Mi", *, annotations=None, labels=None, host_port=0, requests=None, **spec):
    """Other keywords go into the pod's spec as they are, such as `nodeSelector=...`."""
    container = {"name": "main", "image": "pause", "resources": {"requests": {"cpu": cpu, "memory": memory}}}
    if requests:  # extended resources need an equal limit
        container["resources"] = {"requests": container["resources"]["requests"] | requests, "limits": requests}
    if host_port:
        container["ports"] = [{"containerPort": host_port, "hostPort": host_port}]
    return {
        "metadata": {"labels": {"app": app} | (labels or {}), "annotations": annotations or {}},
        "spec": {"containers": [container], **spec},
    }


def pod(name, cpu="100m", *, app=None, namespace="default", **options):
    built = pod_template(app or name, cpu, **options)
    built["metadata"] |= {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Pod", **built}


def workload(kind, name, cpu, spec, **options):
    return {
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"selector": selects(name), "template": pod_template(name, cpu, **options), **spec},
    }


def deployment(name, replicas, cpu="100m", **options):
    return workload("Deployment", name, cpu, {"replicas": replicas}, **options)


def stateful_set(name, replicas, cpu="100m", **options):
    return workload("StatefulSet", name, cpu, {"replicas": replicas, "serviceName": name}, **options)


def daemon_set(name, cpu="100m", **options):
    return workload("DaemonSet", name, cpu, {}, **options)


def job(name, pods=1, cpu="100m", *, run_time="Never", annotations=None, restart="Never", template=None, **spec):
    """`template` adds to the pods' spec, and other keywords to the Job's."""
    annotations = {f"{keys.OWN_PREFIX}run-time": run_time} | (annotations or {})
    made = pod_template(name, cpu, annotations=annotations, restartPolicy=restart, **(template or {}))
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"parallelism": pods, "completions": pods, "template": made, **spec},
    }


def pdb(app, **limit):
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": app, "namespace": "default"},
        "spec": {"selector": selects(app), **limit},
    }


def service(name, **selector):
    """It selects the app of its own name, unless the keywords give labels."""
    spec = {"selector": selector or {"app": name}, "ports": [{"port": 80}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "namespace": "default"}, "spec": spec}


def selects(app):
    return {"matchLabels": {"app": app}}


def spread(app, key, **options):
    """One constraint, for `topologySpreadConstraints=[...]`."""
    constraint = {"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selects(app)}
    return constraint | options


def near(app, key=keys.HOSTNAME, **options):
    """Required pod affinity, for `affinity=...`."""
    term = {"labelSelector": selects(app), "topologyKey": key, **options}
    return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def apart_from(app, key=keys.HOSTNAME, **options):
    return {"podAntiAffinity": near(app, key, **options)["podAffinity"]}


def on_nodes(*terms):
    """Required node affinity: each term is a list of requirements."""
    selector = {"nodeSelectorTerms": [{"matchExpressions": list(term)} for term in terms]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": selector}}


def overlay(name, *requirements, **spec):
    return {
        "apiVersion": "karpenter.sh/v1alpha1",
        "kind": "NodeOverlay",
        "metadata": {"name": name},
        "spec": {"requirements": list(requirements), **spec},
    }


def stored_template(name, cpu="100m", **options):
    meta = {"name": name, "namespace": "default"}
    return {"apiVersion": "v1", "kind": "PodTemplate", "metadata": meta, "template": pod_template(name, cpu, **options)}


def buffer(name, *, deployment=None, **spec):
    """Without a deployment, it refers to the PodTemplate of its own name."""
    ref = {"scalableRef": {"apiGroup": "apps", "kind": "Deployment", "name": deployment}}
    return {
        "apiVersion": "autoscaling.x-k8s.io/v1beta1",
        "kind": "CapacityBuffer",
        "metadata": {"name": name, "namespace": "default"},
        "spec": (ref if deployment else {"podTemplateRef": {"name": name}}) | spec,
    }


def custom(api_version, kind, name, **spec):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def rollout(name, replicas, cpu="100m", **options):
    return deployment(name, replicas, cpu, **options) | {"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout"}


def hpa(name, least, most=100, kind="Deployment"):
    spec = {"scaleTargetRef": {"kind": kind, "name": name}, "minReplicas": least, "maxReplicas": most}
    return custom("autoscaling/v2", "HorizontalPodAutoscaler", name, **spec)


def scaled_object(name, *triggers, **spec):
    triggers = list(triggers) or [{"type": "kafka"}]
    return custom("keda.sh/v1alpha1", "ScaledObject", name, scaleTargetRef={"name": name}, triggers=triggers, **spec)


def cron_trigger(start, end, replicas, zone="UTC"):
    return {
        "type": "cron",
        "metadata": {"start": start, "end": end, "timezone": zone, "desiredReplicas": str(replicas)},
    }


def cron_job(name, schedule, of=None, **spec):
    """`of` is the Job that it makes."""
    template = {"spec": (of or job(name, run_time="1m"))["spec"]}
    return custom("batch/v1", "CronJob", name, schedule=schedule, jobTemplate=template, **spec)


def limit_range(name="limits", type="Container", **rule):
    return custom("v1", "LimitRange", name, limits=[{"type": type, **rule}])


def runtime_class(name, **fields):
    return {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": name},
        "handler": name,
    } | fields
