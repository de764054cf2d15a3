"""Kubernetes' syntax for the keys and values of labels and taints."""

import re

_SEGMENT = r"([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]"
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
KEY_PATTERN = rf"^({_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_SEGMENT}$"
VALUE_PATTERN = rf"^({_SEGMENT})?$"
LONGEST_VALUE = 63
LONGEST_PREFIX = 253

_RULE = f"at most {LONGEST_VALUE} letters, digits, '-', '_' or '.', with a letter or digit at each end"


def key_problem(key: str) -> str:
    """Returns why Kubernetes refuses a label key, or an empty string."""
    prefix, _, name = key.rpartition("/")
    if len(prefix) <= LONGEST_PREFIX and len(name) <= LONGEST_VALUE and re.fullmatch(KEY_PATTERN, key):
        return ""
    return f"{key!r} is not a valid key: after an optional lower-case domain and '/', it takes {_RULE}"


def value_problem(value: str) -> str:
    """Returns why Kubernetes refuses a label value, or an empty string."""
    if len(value) <= LONGEST_VALUE and re.fullmatch(VALUE_PATTERN, value):
        return ""
    return f"{value!r} is not a valid label value, which takes {_RULE}"
