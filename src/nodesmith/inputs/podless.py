"""The kinds that are known to make no pods. Any other that is not modelled is named in a warning."""

_AWS_SERVICES = (
    "acm apigatewayv2 cloudfront cloudwatch cloudwatchlogs dynamodb ec2 ecr efs elasticache elbv2 eventbridge iam kms "
    "lambda memorydb rds route53 s3 secretsmanager sns sqs ssm"
)
_BELOW = {
    "k8s.io": (
        "admissionregistration apiextensions apiregistration certificates coordination discovery events externaldns "
        "flowcontrol.apiserver gateway.networking groupsnapshot.storage internal.apiserver metrics networking node "
        "policy.networking rbac.authorization resource scheduling snapshot.storage storage storagemigration"
    ),
    "aws.upbound.io": _AWS_SERVICES,
    "cert-manager.io": "policy trust",
    "external-secrets.io": "generators",
    "gatekeeper.sh": "config constraints expansion externaldata mutations status syncset templates",
    "istio.io": "networking security telemetry",
    "k8s.aws": "elbv2 networking services vpcresources",
    "kyverno.io": "policies reports",
    "linkerd.io": "policy",
    "projectcalico.org": "crd",
    "services.k8s.aws": _AWS_SERVICES,
    "toolkit.fluxcd.io": "image notification source",
}
_GROUPS = {
    "aws.upbound.io",
    "cert-manager.io",
    "cilium.io",
    "crd.k8s.amazonaws.com",
    "external-secrets.io",
    "kind.x-k8s.io",
    "kyverno.io",
    "linkerd.io",
    "metallb.io",
    "nodesmith.dev",
    "policy",
    "projectcalico.org",
    "secrets-store.csi.x-k8s.io",
    "traefik.containo.us",
    "traefik.io",
    *(f"{name}.{domain}" for domain, names in _BELOW.items() for name in names.split()),
}
"""Each is named in full, since a domain says nothing: sparkoperator.k8s.io and operator.gatekeeper.sh make pods."""
_BUT = {"gateway.networking.k8s.io": ("Gateway",), "metallb.io": ("MetalLB",)}
_KINDS = {
    "": "Binding ComponentStatus Endpoints Secret ServiceAccount",
    "apps": "ControllerRevision",
    "argoproj.io": "AnalysisTemplate AppProject ClusterAnalysisTemplate ClusterWorkflowTemplate WorkflowTemplate",
    "bitnami.com": "SealedSecret",
    "eks.services.k8s.aws": "AccessEntry PodIdentityAssociation",
    "extensions": "Ingress",
    "gateway.envoyproxy.io": "Backend BackendTrafficPolicy ClientTrafficPolicy EnvoyPatchPolicy SecurityPolicy",
    "grafana.integreatly.org": "GrafanaAlertRuleGroup GrafanaDashboard GrafanaDatasource GrafanaFolder",
    "k8s.cni.cncf.io": "NetworkAttachmentDefinition",
    "keda.sh": "ClusterTriggerAuthentication TriggerAuthentication",
    "monitoring.coreos.com": "AlertmanagerConfig PodMonitor Probe PrometheusRule ScrapeConfig ServiceMonitor",
    "route.openshift.io": "Route",
}


def makes_no_pods(group: str, kind: str) -> bool:
    if group in _GROUPS:
        return kind not in _BUT.get(group, ())
    return kind in _KINDS.get(group, "").split()
