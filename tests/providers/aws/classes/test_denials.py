"""A class that is Ready when AWS starts to refuse its credentials."""

import pytest

from nodesmith.providers.aws.classes.profiles import InstanceProfiles
from nodesmith.providers.aws.classes.resolution import ClassResolver
from tests.support.aws.class_bench import Bench


@pytest.mark.parametrize(
    ("operation", "code", "type_", "reason"),
    [
        ("DescribeSubnets", "AuthFailure", "SubnetsReady", "Unauthorized"),
        ("DescribeCluster", "ExpiredTokenException", "AMIsReady", "KubernetesVersionUnknown"),
        ("CreateFleet", "UnauthorizedOperation", "ValidationSucceeded", "CreateFleetAuthCheckFailed"),
    ],
)
async def test_a_class_outlasts_brief_denials_and_reports_a_lasting_one(account, operation, code, type_, reason):
    async def faults_after(minutes):
        await bench.later(minutes)
        await resolver.advance()
        assert resolver.node_class.status.amis == ready.status.amis
        return {name: check.verdict[:2] for name, check in resolver.checks.items() if check.verdict[0] != "True"}

    bench = Bench(account)
    await bench.add_class()
    bench.start()
    ready = await bench.settled()
    await bench.stop()
    resolver = ClassResolver(bench.host, bench.aws, bench, InstanceProfiles(bench.host, bench.aws), ready)
    account.fail(operation, code)
    assert [await faults_after(0), await faults_after(0.1)] == [{}, {}]
    account.heal()
    assert await faults_after(1) == {}

    account.fail(operation, code)
    assert await faults_after(30) == {}
    assert (await faults_after(1))[type_] == ("False", reason)
