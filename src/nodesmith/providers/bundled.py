"""The providers that come with nodesmith. Importing them loads no cloud's SDK."""

from nodesmith.providers.aws import factory as aws
from nodesmith.providers.kwok import factory as kwok

FACTORIES = {"aws": aws.FACTORY, "kwok": kwok.FACTORY}
OFFLINE = {"aws": aws.OFFLINE, "kwok": kwok.OFFLINE}
DEFAULT = "aws"
"""It prices an input that no other provider does, and is the one that a v1beta1 pool meant if it named none."""
CLASS_KINDS = (
    *(factory.class_kind for factory in FACTORIES.values()),
    *(factory.canary_kind for factory in FACTORIES.values() if factory.canary_kind),
)
