"""Launches 2,000 claims at once against EC2's default rate limits, and then deletes them all, in virtual time.

It runs the lifecycle controller, the AWS provider and boto3 against the tests' mock account: once with the limits to
itself, and once with the part of them that other clusters leave. It fails on any timeout or other error, any claim that
is deleted, any instance that is doubled and any that is left.

python benchmarks/launch_burst.py [--claims 2000] [--shares 1 0.4]
"""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from nodesmith.sim.loop import run_virtual
from tests.support.aws.burst import burst_rig


async def run(claims, share):
    print(f"{claims} claims, with {share:.0%} of the limits")
    async with burst_rig(share) as rig:
        account, began = rig.account, time.process_time()
        rig.add_claims(claims)
        launched = await rig.seconds_until(lambda: all(claim.status.provider_id for claim in rig.claims))
        usable = launched + await rig.settle()
        deleted, fleets = rig.deleted, len(account.made("CreateFleet"))
        print(f"  launched after {launched} s and usable after {usable} s, with {fleets} calls of CreateFleet")
        print(f"  terminated after {await rig.delete_all()} s")
        timeouts = sum(count for error, count in rig.errors.items() if "did not answer" in error)
        left = len(account.instances())
        print(
            f"  {timeouts} timeouts, {rig.errors.total() - timeouts} other errors, {deleted} claims deleted, ", end=""
        )
        print(f"{rig.doubled} instances doubled, {left} left, {time.process_time() - began:.0f} CPU s")
        print(f"  throttled: {dict(+account.limits.refused)}")
        for error, count in rig.errors.most_common(3):
            print(f"  {count} times: {error}")
        return not (rig.errors or deleted or rig.doubled or left)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--claims", type=int, default=2000)
    parser.add_argument("--shares", type=float, nargs="+", default=[1, 0.4], help="each at least 0.2")
    args = parser.parse_args()
    results = [run_virtual(run(args.claims, share)) for share in args.shares]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
