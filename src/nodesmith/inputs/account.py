"""The instance types and prices of the user's AWS account."""

from collections.abc import Sequence

from nodesmith.api import kinds
from nodesmith.api.aws.ec2 import Ec2NodeClass
from nodesmith.files.errors import InputError
from nodesmith.inputs.catalogue import InputCatalogue, asks_for_dedicated, bundled_ec2
from nodesmith.inputs.items import InputObject, Warn, of_kind
from nodesmith.providers.loading import load_factory


def account_stock(items: Sequence[InputObject], warn: Warn) -> InputCatalogue:
    """A class that the account cannot resolve gets the bundled catalogue. Raises InputError."""
    if not (classes := [item.view for item in items if isinstance(item.view, Ec2NodeClass)]):
        raise InputError("--provider aws: the input has no EC2NodeClass, nor a pool that refers to one")
    load_factory("aws")  # says how to install the SDK, which the next import needs
    from nodesmith.providers.aws.catalogue.account import read_account

    account = read_account(classes, asks_for_dedicated(items), [claim for _, claim in of_kind(items, kinds.NODE_CLAIM)])
    for notice in account.notices:
        warn(notice)
    if len(account.by_class) == len(classes):
        return InputCatalogue(account.by_class[classes[0].name], account.source, account.by_class)
    bundled = bundled_ec2(items, (), warn)
    source = f"{account.source}; for unresolved classes, {bundled.source}"
    return InputCatalogue(bundled.types, source, bundled.by_class | account.by_class)
