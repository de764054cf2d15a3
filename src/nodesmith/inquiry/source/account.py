"""The instance types and prices of the user's AWS account."""

from collections.abc import Sequence

from nodesmith.api import kinds
from nodesmith.api.ec2 import Ec2NodeClass
from nodesmith.files.errors import InputError
from nodesmith.providers.loading import load_factory
from nodesmith.sim.intake.items import Item, Warn, of_kind
from nodesmith.sim.intake.stock import Stock, asks_for_dedicated, bundled_ec2


def account_stock(items: Sequence[Item], warn: Warn) -> Stock:
    """A class that the account cannot resolve gets the bundled catalogue. Raises InputError."""
    if not (classes := [item.view for item in items if isinstance(item.view, Ec2NodeClass)]):
        raise InputError("--provider aws: the input has no EC2NodeClass, nor a pool that refers to one")
    load_factory("aws")  # says how to install the SDK, which the next import needs
    from nodesmith.providers.aws.account import read_account

    account = read_account(classes, asks_for_dedicated(items), [claim for _, claim in of_kind(items, kinds.NODE_CLAIM)])
    for notice in account.notices:
        warn(notice)
    if len(account.by_class) == len(classes):
        return Stock(account.by_class[classes[0].name], account.source, account.by_class)
    bundled = bundled_ec2(items, (), warn)
    source = f"{account.source}; for unresolved classes, {bundled.source}"
    return Stock(bundled.types, source, bundled.by_class | account.by_class)
