"""Writing YAML that kubectl reads back unchanged."""

from collections.abc import Iterable
from typing import Any

import yaml

from nodesmith.files.scalars import read_plain


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # PyYAML quotes what it would misread itself, but leaves `y`, `08` and `1e3` bare.
    style = "|" if "\n" in text else None if isinstance(read_plain(text), str) else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def dump_documents(docs: Iterable[object]) -> str:
    """Returns one YAML document for each, with keys in their given order."""
    return yaml.dump_all(docs, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
