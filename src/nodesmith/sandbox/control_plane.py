"""etcd, kube-apiserver, kube-scheduler and kube-controller-manager on loopback, with a throwaway CA."""

import http.client
import ipaddress
import json
import re
import ssl
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from nodesmith.api.meta import Json
from nodesmith.sandbox.programs import ChildProcesses, KubectlError, find_programs, free_ports

# Left out: those that expect heartbeats from kubelets, or that dial nodes and pods.
DEFAULT_CONTROLLERS = (
    "cronjob",
    "daemonset",
    "deployment",
    "disruption",
    "endpointslice",
    "ephemeral-volume",
    "garbagecollector",
    "job",
    "namespace",
    "persistentvolume-binder",
    "podgc",
    "pv-protection",
    "pvc-protection",
    "replicaset",
    "replicationcontroller",
    "resourcequota",
    "serviceaccount",
    "statefulset",
)
START_SECONDS = 180
_AUTHORITY = x509.Name.from_rfc4514_string("CN=nodesmith-sandbox")
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)


class ControlPlane:
    """A local control plane, as a context manager. Without `controllers`, no kube-controller-manager starts."""

    def __init__(
        self,
        crds: Sequence[Json] = (),
        controllers: Sequence[str] = DEFAULT_CONTROLLERS,
        *,
        audit: bool = False,
        webhooks: bool = False,
        version: str | None = None,
    ) -> None:
        self._crds, self._controllers, self._audit, self._webhooks = crds, controllers, audit, webhooks
        self.programs = find_programs(version)

    def __enter__(self) -> Self:
        self.processes = ChildProcesses()
        self.directory = self.processes.directory
        self.kubeconfig = self.directory / "kubeconfig"
        try:
            self._start()
        except BaseException:
            self.processes.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.processes.close()

    @cached_property
    def minor_version(self) -> str:
        """The API server's version, such as `1.34`, or empty if it does not say."""
        done = subprocess.run([self.programs["kube-apiserver"], "--version"], capture_output=True, check=False)
        version = re.search(rb"v(1\.\d+)", done.stdout)
        return version[1].decode() if version else ""

    def kubectl(self, *args: str, stdin: str | None = None) -> str:
        """Runs kubectl, and returns what it prints. Raises KubectlError."""
        done = subprocess.run(
            [self.programs["kubectl"], "--kubeconfig", self.kubeconfig, *args],
            env={"HOME": str(self.directory)},  # so that the user's cache and preferences stay out of it
            input=stdin or "",
            capture_output=True,
            encoding="utf-8",
            check=False,
        )
        if done.returncode:
            raise KubectlError(done.stderr.strip() or f"kubectl ended with status {done.returncode}")
        return done.stdout

    def apply(self, *manifests: Json) -> None:
        self.kubectl("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}))

    def await_crds(self) -> None:
        self.kubectl("wait", "--for=condition=Established", "--timeout=60s", "crd", "--all")

    def audit_log(self) -> list[Json]:
        """With `audit`, the events of every request that the API server has begun to answer."""
        return [json.loads(line) for line in (self.directory / "audit.log").read_text().split("\n")[:-1]]

    def _start(self) -> None:
        self._authority = CertificateAuthority(self.directory)
        self._server = self._authority.issue("server")
        self._admin = self._authority.issue("admin", "system:masters")
        self._port, etcd_port, peer_port = free_ports(3)
        self._write_kubeconfig()
        self._start_etcd(f"https://127.0.0.1:{etcd_port}", f"https://127.0.0.1:{peer_port}")
        self._start_api_server(f"https://127.0.0.1:{etcd_port}")
        self._await_api_server()  # kube-controller-manager gives up on an unready server after 10 s
        self._start_client("kube-scheduler")
        if self._crds:  # first, because the garbage collector looks for new kinds only every 30 s
            self.apply(*self._crds)
            self.await_crds()
        if self._controllers:
            self._start_client("kube-controller-manager", f"--controllers={','.join(self._controllers)}")

    def _write_kubeconfig(self) -> None:
        cluster = {
            "server": f"https://127.0.0.1:{self._port}",
            "certificate-authority": str(self._authority.certificate),
        }
        user = {"client-certificate": str(self._admin.certificate), "client-key": str(self._admin.key)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "admin", "user": user}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "admin"}}],
            "current-context": "sandbox",
        }
        self.kubeconfig.write_text(json.dumps(config, indent=2))

    def _start_etcd(self, url: str, peer_url: str) -> None:
        flags = [
            f"--data-dir={self.directory / 'etcd'}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--unsafe-no-fsync",
        ]
        for side in ("", "peer-"):  # other users of the machine can reach loopback too
            flags += [
                f"--{side}cert-file={self._server.certificate}",
                f"--{side}key-file={self._server.key}",
                f"--{side}trusted-ca-file={self._authority.certificate}",
                f"--{side}client-cert-auth",
            ]
        # Without it a restarted watch can stall. As a variable, it is harmless to an etcd that lacks the flag.
        env = {"ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL": "500ms"}
        self.processes.start("etcd", [self.programs["etcd"], *flags], env)

    def _start_api_server(self, etcd_url: str) -> None:
        signer = self._authority.issue("service-accounts")
        # No container runs, so a pod needs no account, and only a webhook that the caller serves could answer.
        unused = ["ServiceAccount"]
        if not self._webhooks:
            unused += ["MutatingAdmissionWebhook", "ValidatingAdmissionWebhook"]
        flags = [
            f"--etcd-servers={etcd_url}",
            f"--etcd-cafile={self._authority.certificate}",
            f"--etcd-certfile={self._server.certificate}",
            f"--etcd-keyfile={self._server.key}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self._port}",
            f"--tls-cert-file={self._server.certificate}",
            f"--tls-private-key-file={self._server.key}",
            f"--client-ca-file={self._authority.certificate}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={signer.certificate}",
            f"--service-account-signing-key-file={signer.key}",
            "--service-account-issuer=https://127.0.0.1",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--endpoint-reconciler-type=none",
            f"--disable-admission-plugins={','.join(unused)}",
            f"--egress-selector-config-file={self._write_egress_config()}",
        ]
        if self.minor_version == "1.34":  # this estimate stalls lists on etcd 3.4
            flags.append("--feature-gates=SizeBasedListCostEstimate=false")
        if self._audit:
            rule = {"level": "Metadata", "omitStages": ["RequestReceived"]}  # too early to know who is impersonated
            policy = self.directory / "audit-policy.json"
            policy.write_text(json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}))
            flags += [f"--audit-policy-file={policy}", f"--audit-log-path={self.directory / 'audit.log'}"]
        self.processes.start("kube-apiserver", [self.programs["kube-apiserver"], *flags], {})

    def _write_egress_config(self) -> Path:
        """Sends the API server's calls to pods and Services, such as an APIService's, to a socket that is not there."""
        transport = {"uds": {"udsName": str(self.directory / "no-network")}}
        route = {"name": "cluster", "connection": {"proxyProtocol": "HTTPConnect", "transport": transport}}
        config = {"apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration"}
        path = self.directory / "egress.json"
        path.write_text(json.dumps(config | {"egressSelections": [route]}))
        return path

    def _start_client(self, name: str, *flags: str) -> None:
        shared = ["--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=1000"]
        self.processes.start(name, [self.programs[name], f"--kubeconfig={self.kubeconfig}", *shared, *flags], {})

    def _await_api_server(self) -> None:
        tls = ssl.create_default_context(cafile=self._authority.certificate)
        tls.load_cert_chain(self._admin.certificate, self._admin.key)
        deadline = time.monotonic() + START_SECONDS
        while not all(self._serves(path, tls) for path in ("/readyz", "/api/v1/namespaces/default")):
            self.processes.check()
            if time.monotonic() > deadline:
                raise self.processes.failure("kube-apiserver", f"was not ready after {START_SECONDS} s")
            time.sleep(0.1)

    def _serves(self, path: str, tls: ssl.SSLContext) -> bool:
        connection = http.client.HTTPSConnection("127.0.0.1", self._port, timeout=5, context=tls)
        try:
            connection.request("GET", path)
            return connection.getresponse().status == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()


@dataclass(frozen=True)
class CertificateFiles:
    """The paths of a certificate and its private key."""

    certificate: Path
    key: Path


class CertificateAuthority:
    """A certificate authority whose own key is never written down."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._key = ec.generate_private_key(ec.SECP256R1())
        extensions = [x509.BasicConstraints(ca=True, path_length=0), _SIGNS_CERTIFICATES]
        self.certificate = self._sign("ca", _AUTHORITY, self._key, extensions)

    def issue(self, name: str, group: str = "nodesmith") -> CertificateFiles:
        """An identity that can serve on loopback, and can log in as that user in that group."""
        key = ec.generate_private_key(ec.SECP256R1())
        key_file = self._directory / f"{name}.key"
        key_file.touch(mode=0o600)
        key_file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption()))
        extensions = [
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        subject = x509.Name.from_rfc4514_string(f"CN={name},O={group}")
        return CertificateFiles(self._sign(name, subject, key, extensions), key_file)

    def _sign(
        self, name: str, subject: x509.Name, key: ec.EllipticCurvePrivateKey, extensions: Sequence[x509.ExtensionType]
    ) -> Path:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=_AUTHORITY,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(hours=1),
            not_valid_after=now + timedelta(days=365),
        )
        for extension in (*extensions, x509.SubjectKeyIdentifier.from_public_key(key.public_key())):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        path = self._directory / f"{name}.crt"
        path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM))
        return path
