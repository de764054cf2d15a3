"""What every test shares: no way to reach a real cluster or cloud, repeatable examples, and a real control plane.

To choose kube-controller-manager's controllers, mark the module (for `control_plane`) or the test (for
`fresh_control_plane`) with `pytest.mark.control_plane(controllers=[...])`. With none, it is not started.
"""

import os

import pytest
from hypothesis import HealthCheck, settings

from nodesmith.providers import bundled
from nodesmith.sandbox.control_plane import ControlPlane
from nodesmith.sandbox.programs import UnsupportedPlatform, find_programs

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True, scope="session")
def _no_real_credentials(tmp_path_factory):
    nowhere = str(tmp_path_factory.mktemp("no-credentials") / "missing")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "KUBERNETES_"))]:
            patch.delenv(name)
        for name in ("KUBECONFIG", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, nowhere)
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "kubernetes_programs" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.control_plane)


@pytest.fixture(scope="session")
def kubernetes_programs():
    """The path of each program by its name, installed if need be."""
    try:
        return find_programs()
    except UnsupportedPlatform as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def control_plane(request, kubernetes_programs):
    """A control plane with our CRDs and no kubelets, shared by a module's tests."""
    with _control_plane_for(request.node) as plane:
        yield plane


@pytest.fixture
def fresh_control_plane(request, kubernetes_programs):
    """The same, for one test alone."""
    with _control_plane_for(request.node) as plane:
        yield plane


def _control_plane_for(node):
    options = next((marker.kwargs for marker in node.iter_markers("control_plane") if marker.kwargs), {})
    return ControlPlane(**{"crds": bundled.manifests()} | options)
