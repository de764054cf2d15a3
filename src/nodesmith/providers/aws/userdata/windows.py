"""User data for Windows: one PowerShell block, with the user's text before the call that joins the cluster."""

import re

from nodesmith.providers.aws.userdata.bootstrap import BootstrapConfig, UserDataError, kubelet_flags

_WRAPPED = re.compile(r"\s*<powershell>(.*)</powershell>\s*", re.DOTALL | re.IGNORECASE)
_SINGLE_QUOTE = re.compile("['\u2018\u2019\u201a\u201b]")  # PowerShell takes the typographic ones for it, too


def windows(bootstrap: BootstrapConfig) -> bytes:
    cluster = bootstrap.cluster
    parameters = {
        "EKSClusterName": cluster.name,
        "APIServerEndpoint": cluster.endpoint,
        "Base64ClusterCA": cluster.ca_bundle,
        "KubeletExtraArgs": kubelet_flags(bootstrap),
        "DNSClusterIP": bootstrap.dns_address,
    }
    arguments = " ".join(f"-{name} {_quoted(value)}" for name, value in parameters.items() if value)
    own = wrapped[1] if (wrapped := _WRAPPED.fullmatch(bootstrap.own_text)) else bootstrap.own_text
    script = rf'& "$env:ProgramFiles\Amazon\EKS\Start-EKSBootstrap.ps1" {arguments}'
    if own:
        script = f"{own}\n{script}"
    if "</powershell>" in script.lower():
        raise UserDataError("it contains </powershell>, which would end the script before the node joins the cluster")
    return f"<powershell>\n{script}\n</powershell>".encode()


def _quoted(text: str) -> str:
    return "'" + _SINGLE_QUOTE.sub(r"\g<0>\g<0>", text) + "'"
