"""The kinds that are known to make no pods. Any other that is not modelled is named in a warning."""

_GROUPS = (
    ".k8s.io",
    ".crd.k8s.amazonaws.com",
    ".elbv2.k8s.aws",
    ".networking.k8s.aws",
    ".services.k8s.aws",
    ".vpcresources.k8s.aws",
    ".aws.upbound.io",
    ".bitnami.com",
    ".cert-manager.io",
    ".cilium.io",
    ".external-secrets.io",
    ".gatekeeper.sh",
    ".image.toolkit.fluxcd.io",
    ".kyverno.io",
    ".linkerd.io",
    ".metallb.io",
    ".networking.istio.io",
    ".nodesmith.dev",
    ".notification.toolkit.fluxcd.io",
    ".policy",
    ".projectcalico.org",
    ".secrets-store.csi.x-k8s.io",
    ".security.istio.io",
    ".source.toolkit.fluxcd.io",
    ".telemetry.istio.io",
    ".traefik.containo.us",
    ".traefik.io",
)
"""These groups and those below them."""
_BUT = {
    "gateway.networking.k8s.io": ("Gateway",),
    "kustomize.config.k8s.io": ("Kustomization", "Component"),
}
_KINDS = {
    "": "Binding ComponentStatus Endpoints Secret ServiceAccount",
    "apps": "ControllerRevision",
    "argoproj.io": "AnalysisTemplate AppProject ClusterAnalysisTemplate ClusterWorkflowTemplate WorkflowTemplate",
    "extensions": "Ingress",
    "gateway.envoyproxy.io": "Backend BackendTrafficPolicy ClientTrafficPolicy EnvoyPatchPolicy SecurityPolicy",
    "grafana.integreatly.org": "GrafanaAlertRuleGroup GrafanaDashboard GrafanaDatasource GrafanaFolder",
    "k8s.cni.cncf.io": "NetworkAttachmentDefinition",
    "keda.sh": "ClusterTriggerAuthentication TriggerAuthentication",
    "monitoring.coreos.com": "AlertmanagerConfig PodMonitor Probe PrometheusRule ScrapeConfig ServiceMonitor",
    "route.openshift.io": "Route",
}


def makes_no_pods(group: str, kind: str) -> bool:
    if f".{group}".endswith(_GROUPS):
        return kind not in _BUT.get(group, ())
    return kind in _KINDS.get(group, "").split()
