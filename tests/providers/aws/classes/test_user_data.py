"""User data, read back by the parsers and shells that a node would use."""

import base64
import email
import subprocess
import tomllib

import pytest
import yaml

from nodesmith.api import keys
from nodesmith.api.aws.bottlerocket import dropped_settings
from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.providers.aws.classes.discovered import UnusableClass
from nodesmith.providers.aws.classes.template import (
    LARGEST_USER_DATA,
    TemplateEnvironment,
    TemplateVariant,
    template_data,
)
from nodesmith.providers.aws.classes.user_data import ClusterDetails
from tests.support.aws.ec2_classes import EVERY_FIELD, ec2_class
from tests.support.manifests import typed

KUBELET = EVERY_FIELD["kubelet"]
LABELS = f"{keys.CAPACITY_TYPE}=spot,{keys.DO_NOT_SYNC_TAINTS}=true,team=shop"
CLAIM = {
    "metadata": {"labels": {"team": "shop", keys.ARCH: "amd64", "node-role.kubernetes.io/web": "", "k8s.io/a": ""}},
    "spec": {
        "taints": [{"key": "gpu", "value": "on", "effect": "NoSchedule"}],
        "startupTaints": [{"key": "gpu", "effect": "NoExecute"}, {"key": keys.UNREGISTERED, "effect": "NoExecute"}],
    },
}
NODE_CONFIG = "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  kubelet: {flags: [--v=2]} # é\n"
ARCHIVE = """
MIME-Version: 1.0
Content-Type: multipart/mixed; boundary="B"

--B
Content-Type: text/cloud-boothook
Merge-Type: list(append)

From here
--B
Content-Type: application/node.eks.aws

kind: NodeConfig
--B--
"""


def render(family, text=None, *, cluster="shop", dns="172.20.0.10", image="", **spec):
    status = {"amis": [{"id": "ami-1", "name": image, "requirements": []}]}
    node_class = typed(EC2_NODE_CLASS, ec2_class(amiFamily=family, userData=text, **spec) | {"status": status})
    environment = TemplateEnvironment(ClusterDetails(cluster, "https://shop.invalid", "Y2E=", "172.20.0.0/16", dns))
    data = template_data(node_class, typed(NODE_CLAIM, CLAIM), TemplateVariant("ami-1", 29, "spot", {}), environment)
    return base64.b64decode(data.get("UserData", ""))


def parts(data):
    message = email.message_from_bytes(data)
    assert not message.defects
    return [(part.get_content_type(), part.get_payload(decode=True).decode()) for part in message.get_payload()]


def test_al2023_gets_a_node_config():
    [(content_type, text)] = parts(render("AL2023"))
    assert content_type == "application/node.eks.aws"
    taints = [*CLAIM["spec"]["taints"], *CLAIM["spec"]["startupTaints"]]
    assert yaml.safe_load(text) == {
        "apiVersion": "node.eks.aws/v1alpha1",
        "kind": "NodeConfig",
        "spec": {
            "cluster": {
                "name": "shop",
                "apiServerEndpoint": "https://shop.invalid",
                "certificateAuthority": "Y2E=",
                "cidr": "172.20.0.0/16",
            },
            "kubelet": {
                "config": {"clusterDNS": ["172.20.0.10"], "maxPods": 29, "registerWithTaints": taints},
                "flags": [f'--node-labels="{LABELS}"'],
            },
        },
    }


def test_al2023_passes_on_every_kubelet_setting():
    spec = yaml.safe_load(parts(render("AL2023", kubelet=KUBELET, instanceStorePolicy="RAID0"))[0][1])["spec"]
    assert spec["kubelet"]["config"].items() >= KUBELET.items()
    assert spec["instance"] == {"localStorage": {"strategy": "RAID0"}}


@pytest.mark.parametrize("family", ["AL2023", "AL2"])
@pytest.mark.parametrize(
    ("text", "content_type"),
    [
        ("#!/bin/bash\necho kind: of ${HOME} `x`\n", "text/x-shellscript"),
        ("echo note: done\n", "text/x-shellscript"),
        ("#!/bin/sh\necho é ☃ " + "x" * 2000, "text/x-shellscript"),
        ("#!/bin/sh\ncat <<E\n--//\n--///--\nFrom me\nE\n", "text/x-shellscript"),
        ("#cloud-config\npackages: [jq]\n", "text/cloud-config"),
        (NODE_CONFIG, "application/node.eks.aws"),
        ("---\n" + NODE_CONFIG, "application/node.eks.aws"),
    ],
)
def test_the_users_text_comes_first_and_unchanged(family, text, content_type):
    data = render(family, text)
    own, ours = parts(data)
    assert own == (content_type, text)
    assert ours == parts(render(family))[0]
    assert render(family, text.replace("\n", "\r\n")) == data


@pytest.mark.parametrize("ending", ["--B--\n", "--B\n", ""])
def test_the_users_archive_is_split_into_its_parts(ending):
    data = render("AL2023", ARCHIVE.replace("--B--\n", ending))
    assert [(sort, text.strip()) for sort, text in parts(data)[:-1]] == [
        ("text/cloud-boothook", "From here"),
        ("application/node.eks.aws", "kind: NodeConfig"),
    ]
    assert b"\nMerge-Type: list(append)\n" in data


def test_bash_hands_al2s_script_each_value_as_one_word(tmp_path):
    name = 'it\'s $(touch a); `touch b` "x"'
    data = render("AL2", cluster=name, dns="fd00::a", kubelet=KUBELET | {"clusterDNS": []}, instanceStorePolicy="RAID0")
    command = parts(data)[0][1].splitlines()[-1].replace("/etc/eks/bootstrap.sh", r"printf '%s\n'")
    words = subprocess.run(["bash", "-c", command], cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()
    options = dict(zip(words[1::2], words[2::2], strict=True))
    assert words[0] == name
    assert options.pop("--kubelet-extra-args").split() == [
        f'--node-labels="{LABELS}"',
        f'--register-with-taints="gpu=on:NoSchedule,gpu:NoExecute,{keys.UNREGISTERED}:NoExecute"',
        "--max-pods=20",
        "--pods-per-core=2",
        '--system-reserved="cpu=100m,pid=1000"',
        '--kube-reserved="memory=1Gi"',
        '--eviction-hard="memory.available<5%"',
        '--eviction-soft="nodefs.available<500Mi"',
        '--eviction-soft-grace-period="nodefs.available=1m30s"',
        "--eviction-max-pod-grace-period=60",
        "--image-gc-high-threshold=85",
        "--image-gc-low-threshold=0",
        "--cpu-cfs-quota=false",
    ]
    assert options == {
        "--apiserver-endpoint": "https://shop.invalid",
        "--b64-cluster-ca": "Y2E=",
        "--ip-family": "ipv6",
        "--dns-cluster-ip": "fd00::a",
        "--use-max-pods": "false",
        "--local-disks": "raid0",
    }


def test_bottlerocket_merges_with_the_users_settings():
    own = """
    [settings.kubernetes]
    cluster-name = "other"
    kube-api-qps = 30
    no-such-setting = 1
    node-labels = { team = "other", mine = "a" }
    node-taints = { mine = [":NoSchedule"] }
    [settings.host-containers.admin]
    enabled = true
    """
    settings = tomllib.loads(render("Bottlerocket", own, kubelet=KUBELET).decode())["settings"]
    assert dropped_settings(own) == ["settings.kubernetes.no-such-setting"]
    assert settings.pop("kubernetes") == {
        "cluster-name": "shop",
        "api-server": "https://shop.invalid",
        "cluster-certificate": "Y2E=",
        "cluster-dns-ip": "10.0.0.10",
        "kube-api-qps": 30,
        "max-pods": 20,
        "node-labels": {"mine": "a"} | dict(label.split("=") for label in LABELS.split(",")),
        "node-taints": {"gpu": ["on:NoSchedule", ":NoExecute"], keys.UNREGISTERED: [":NoExecute"]},
        "system-reserved": KUBELET["systemReserved"],
        "kube-reserved": KUBELET["kubeReserved"],
        "eviction-hard": KUBELET["evictionHard"],
        "eviction-soft": KUBELET["evictionSoft"],
        "eviction-soft-grace-period": {"nodefs.available": "90s"},
        "eviction-max-pod-grace-period": 60,
        "image-gc-high-threshold-percent": "85",
        "image-gc-low-threshold-percent": "0",
        "cpu-cfs-quota-enforced": False,
    }
    assert settings == {"host-containers": {"admin": {"enabled": True}}}


@pytest.mark.parametrize(
    ("field", "setting", "written", "passed"),
    [
        *(
            ("evictionSoftGracePeriod", "eviction-soft-grace-period", *pair)
            for pair in [("0", "0s"), ("30s1m", "90s"), (".5m", "30s"), ("+100s", "100s"), ("1500000us", "1.5s")]
        ),
        *(("evictionHard", "eviction-hard", *pair) for pair in [("100%", "0%"), ("99.5%", "99.5%"), ("1Ei", "1Ei")]),
        ("evictionSoft", "eviction-soft", "100.00%", "0%"),
        ("kubeReserved", "kube-reserved", "1E9", "1000000000"),
        ("systemReserved", "system-reserved", "25e-2", "0.25"),
    ],
)
def test_bottlerocket_gets_values_in_the_forms_that_it_takes(field, setting, written, passed):
    key = "cpu" if field.endswith("Reserved") else "memory.available"
    data = render("Bottlerocket", kubelet={field: {key: written}})
    assert tomllib.loads(data.decode())["settings"]["kubernetes"][setting] == {key: passed}


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("kube-api-qps", "30", '"30"'),
        ("seccomp-default", "true", '"true"'),
        ("image-gc-high-threshold-percent", "80", "80.5"),
        ("allowed-unsafe-sysctls", '["net.*"]', '"net.*"'),
        ("shutdown-grace-period", '"1m30s"', '"90"'),
        ("container-log-max-size", '"10Mi"', '"10MB"'),
        ("kube-reserved", '{ cpu = "1" }', "{ cpu = 1 }"),
        ("eviction-hard", '{ "memory.available" = "5%" }', '{ memory.available = "5%" }'),
        ("eviction-soft", '{ "pid.available" = "0.5%" }', '{ "pid.available" = "100%" }'),
        ("node-labels", '{ "a.b/c" = "" }', '{ c = "two words" }'),
        ("static-pods", '{ a = { enabled = true, manifest = "e30=" } }', "{ a = { enable = true } }"),
    ],
)
def test_a_value_that_would_stop_bottlerocket_from_booting_is_named(name, good, bad):
    assert name in render("Bottlerocket", f"settings.kubernetes.{name} = {good}").decode()
    with pytest.raises(UnusableClass, match=f"would not boot with settings.kubernetes.{name},"):
        render("Bottlerocket", f"settings.kubernetes.{name} = {bad}")


@pytest.mark.parametrize(("release", "names_folders"), [("v1.45.0-a", True), ("v1.46.0-a", False), ("mine", True)])
def test_bottlerocket_mounts_local_disks_as_its_release_can(release, names_folders):
    data = render("Bottlerocket", image=f"bottlerocket-aws-k8s-1.34-x86_64-{release}", instanceStorePolicy="RAID0")
    init, bind = tomllib.loads(data.decode())["settings"]["bootstrap-commands"]["000-mount-instance-storage"][
        "commands"
    ]
    assert (init[-1], bind[2], "/var/lib/kubelet" in bind) == ("init", "bind", names_folders)


def test_windows_runs_the_users_text_and_then_joins():
    opening, own, call, closing = render("Windows2022", "echo $a", cluster="a'b\u2019$c").decode().splitlines()
    assert (opening, own, closing) == ("<powershell>", "echo $a", "</powershell>")
    assert (
        "Start-EKSBootstrap.ps1\" -EKSClusterName 'a''b\u2019\u2019$c' -APIServerEndpoint 'https://shop.invalid'"
        in call
    )
    assert call.endswith(f"{keys.UNREGISTERED}:NoExecute\" --max-pods=29' -DNSClusterIP '172.20.0.10'")
    assert render("Windows2022", "<powershell>echo $a</powershell>\n") == render("Windows2022", "echo $a")


def test_custom_text_is_left_alone_up_to_the_limit():
    text = "é\r\n".ljust(LARGEST_USER_DATA - 1)
    assert render("Custom", text) == text.encode()
    assert render("Custom") == b""
    with pytest.raises(UnusableClass, match="16385 bytes"):
        render("Custom", text + " ")


@pytest.mark.parametrize(
    ("family", "spec", "reason", "complaint"),
    [
        ("AL2023", {"text": "#!" + "x" * 16000}, "UserDataSizeLimitExceeded", "EC2 allows 16384"),
        ("AL2023", {"text": NODE_CONFIG + " - [x"}, "UserDataInvalid", "not valid YAML"),
        ("AL2", {"text": ARCHIVE.replace('"B"', '"C"')}, "UserDataInvalid", "no parts"),
        ("Bottlerocket", {"text": "#!/bin/bash\necho hi"}, "UserDataInvalid", "needs TOML.*line 2"),
        ("Bottlerocket", {"text": "settings.kubernetes = 1"}, "UserDataInvalid", "kubernetes must be a TOML table"),
        ("Bottlerocket", {"kubelet": {"evictionMaxPodGracePeriod": -1}}, "UserDataInvalid", "max-pod-grace-period"),
        ("Windows2019", {"text": "echo '</PowerShell>'"}, "UserDataInvalid", "</powershell>"),
        ("AL2", {"kubelet": {"clusterDNS": ["1.1.1.1; reboot"]}}, "SpecInvalid", "clusterDNS"),
        ("AL2", {"kubelet": {"clusterDNS": ["fd00::a%$(reboot)"]}}, "SpecInvalid", "clusterDNS"),
    ],
)
def test_what_cannot_be_used_is_named(family, spec, reason, complaint):
    with pytest.raises(UnusableClass, match=complaint) as raised:
        render(family, **spec)
    assert raised.value.reason == reason
