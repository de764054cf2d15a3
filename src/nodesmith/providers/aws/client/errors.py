"""How a call to AWS fails."""

from nodesmith.providers.port import ProviderError, Throttled


class AwsError(ProviderError):
    """A failed call to AWS. Unless it is AwsUnanswered, the last attempt changed nothing."""

    def __init__(self, action: str, code: str, message: str) -> None:
        super().__init__(f"{action} failed: {code}: {message}")
        self.action = action  # as IAM names it, such as `ec2:CreateFleet`
        self.code = code


class AwsDenied(AwsError):
    """A permission is missing, or the credentials are."""


class AwsNotFound(AwsError):
    """The resource was not found. Of something just made, this proves nothing: AWS's answers lag."""


class AwsAlreadyExists(AwsError):
    """A resource of that name exists already."""


class AwsThrottled(AwsError, Throttled):
    """The account's rate limit for the action was reached."""


class AwsUnanswered(AwsError):
    """No usable reply came, or the server failed. A write may have happened."""


class AwsReadOnly(AwsError):
    """A write was asked of a connection that only reads. It was never sent."""


RATE_LIMITED = "RequestLimitExceeded"
_DENIED = ("Unauthorized", "AccessDenied", "AuthFailure", "ExpiredToken", "InvalidClientTokenId", "UnrecognizedClient")
_SIGNS: tuple[tuple[type[AwsError], tuple[str, ...]], ...] = (
    (AwsThrottled, (RATE_LIMITED, "Throttl", "TooManyRequests")),
    (AwsDenied, _DENIED),
    (
        AwsNotFound,
        ("NotFound", "NoSuchEntity", "NonExistentQueue", "QueueDoesNotExist", "InvalidPlacementGroup.Unknown"),
    ),
    (AwsAlreadyExists, ("AlreadyExists",)),
)


def error_for(action: str, code: str, message: str, status: int) -> AwsError:
    otherwise = AwsUnanswered if status >= 500 else AwsError
    error_type = next((error_type for error_type, signs in _SIGNS if any(sign in code for sign in signs)), otherwise)
    return error_type(action, code, message)
