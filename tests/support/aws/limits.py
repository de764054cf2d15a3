"""EC2's default rate limits, from docs.aws.amazon.com/ec2/latest/devguide/ec2-api-throttling.html.

Each action has a bucket of requests, and two have a bucket of instances as well. That page does not say whether a
fleet's instances come out of RunInstances's bucket. Here they do, which is the harsher reading.
"""

import time
from collections import Counter

THROTTLED = "RequestLimitExceeded"
# A bucket's size, and what it gains each second.
_READS, _WHOLE_LISTINGS, _WRITES = (100, 20), (50, 10), (50, 5)
_REQUESTS = {"CreateTags": (100, 10), "RunInstances": (5, 2), "TerminateInstances": (100, 5)}
_INSTANCES = {"RunInstances": (1000, 2), "TerminateInstances": (1000, 20)}
_LONG_LISTINGS = ("DescribeInstances", "DescribeInstanceStatus", "DescribeSecurityGroups")


class Limits:
    """The token buckets of one account and region."""

    def __init__(self):
        self.enforced = True
        self.seconds = time.monotonic
        self.share = 1.0
        """The part of each bucket and of its refill that the account's other users leave."""
        self.refused = Counter()
        """By operation."""
        self._levels = {}

    def admit(self, call):
        """Whether there are tokens for the call, which then takes them."""
        name, params = call.operation, call.params
        if name in _LONG_LISTINGS and not params.keys() & {"Filters", "MaxResults", "NextToken"}:
            return self._take(name, "whole listings", _WHOLE_LISTINGS)
        if not self._take(name, "requests", _REQUESTS.get(name, _READS if name.startswith("Describe") else _WRITES)):
            return False
        return name != "TerminateInstances" or self.admit_instances(name, len(params["InstanceIds"]))

    def admit_instances(self, operation, count):
        return self._take(operation, "instances", _INSTANCES[operation], count)

    def _take(self, operation, unit, bucket, count=1):
        now, (size, refill) = self.seconds(), (self.share * figure for figure in bucket)
        level, since = self._levels.get((operation, unit), (size, now))
        level = min(size, level + refill * (now - since))
        admitted = level >= count or not self.enforced
        self._levels[operation, unit] = max(0, level - count * admitted), now
        self.refused[operation] += not admitted
        return admitted
