"""Links to checkpoints, and the form of a link that is safe to print and to store."""

from __future__ import annotations

import hashlib
import json
import os
import re

_LINK = re.compile(r"(https?|hf)://(?:[^/?#]*@)?([^?#]*)(?:\?([^#]*))?(?:#.*)?", re.DOTALL | re.IGNORECASE)
_HIDDEN = re.compile(r"hidden=[0-9a-f]{16}")
# The whole links, by their public forms. They are in the environment so that spawned workers have them too.
_VARIABLE = "FAIRSEQ_CKPT_UPGRADE_LINKS"


def is_link(name: object) -> bool:
    return isinstance(name, str) and bool(_LINK.fullmatch(name))


def public(name: str) -> str:
    """Return a link without its login, and with a digest in place of its query. Any other name stays as it is.

    A query may hold a token or choose the file, so two links that differ there keep different forms.
    """
    if not (match := _LINK.fullmatch(name)):
        return name
    scheme, place, query = match.groups()
    if query and not _HIDDEN.fullmatch(query):
        query = "hidden=" + hashlib.sha256(query.encode(errors="replace")).hexdigest()[:16]
    return f"{scheme.lower()}://{place}" + (f"?{query}" if query else "")


def set_aside(name: str) -> str:
    """Return the public form of a link, and remember the whole link for its download."""
    if (shown := public(name)) != name:
        os.environ[_VARIABLE] = json.dumps({**json.loads(os.environ.get(_VARIABLE, "{}")), shown: name})
    return shown


def whole(link: str) -> str:
    """Return the link as it was typed, if this process or its parent has set it aside."""
    return str(json.loads(os.environ.get(_VARIABLE, "{}")).get(link, link))


def lacks_its_query(link: str) -> bool:
    return bool(_HIDDEN.fullmatch(link.partition("?")[2]))
