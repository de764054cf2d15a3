"""The environments that EKS gives a pod. Every server is on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from nodesmith.providers.aws.client import AwsDenied, AwsError, connect
from tests.support.aws.server import LOOPBACK, OWNER

FOR_EVER = "2999-01-01T00:00:00Z"


@pytest.fixture
def pod(account, monkeypatch):
    """Has no keys. Gives a function that sets variables."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    return lambda **variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


@pytest.fixture
def issuer():
    """Stands in for STS, which is posted to, and for the Pod Identity agent. `tokens` are those that it was shown."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.tokens.append(self.headers["Authorization"])
            self._reply(json.dumps({"AccessKeyId": "a", "SecretAccessKey": "b", "Token": "c", "Expiration": FOR_EVER}))

        def do_POST(self):
            server.tokens.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            fields = {"AccessKeyId": "a", "SecretAccessKey": "b", "SessionToken": "c", "Expiration": FOR_EVER}
            xml = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
            for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"):
                xml = f"<{tag}>{xml}</{tag}>"
            self._reply(xml)

        def _reply(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

    with HTTPServer((LOOPBACK, 0), Handler) as server:
        server.tokens, server.url = [], f"http://{LOOPBACK}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


async def test_irsa_uses_the_clusters_own_region_and_an_unreadable_token_is_named(pod, issuer, tmp_path):
    token, regions = tmp_path / "token", []
    pod(AWS_REGION="us-west-2", AWS_ENDPOINT_URL_STS=issuer.url)
    pod(AWS_ROLE_ARN=f"arn:aws:iam::{OWNER}:role/controller", AWS_WEB_IDENTITY_TOKEN_FILE=token)
    aws = connect(read_only=True)
    aws._session.events.register("before-call.sts", lambda context, **_: regions.append(context["client_region"]))
    wishes = [{"Type": "TERM_MATCH", "Field": field, "Value": "none"} for field in ("productFamily", "regionCode")]
    with pytest.raises(AwsError, match=str(token)):
        await aws.call("pricing", "get_products", ServiceCode="AmazonEC2", Filters=wishes)
    token.write_text("projected")
    await aws.call("ec2", "describe_images")
    assert regions == ["us-west-2"]
    assert "WebIdentityToken=projected" in issuer.tokens[0]


async def test_pod_identity_works_and_missing_credentials_are_looked_for_again(pod, issuer, tmp_path):
    aws, token = connect(read_only=True), tmp_path / "token"
    with pytest.raises(AwsDenied, match="bind a role to its service account"):
        await aws.call("ec2", "describe_images")
    token.write_text("projected")
    pod(AWS_CONTAINER_CREDENTIALS_FULL_URI=issuer.url, AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=token)
    await aws.call("ec2", "describe_images")
    assert issuer.tokens == ["projected"]
