"""`hf://OWNER/REPOSITORY[@REVISION][/PATH]`: one checkpoint of the Hugging Face hub, with the files that it reads."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import re
import sys
from collections.abc import Sequence
from os.path import basename, dirname
from typing import Any
from urllib.parse import unquote

import huggingface_hub.constants
from tqdm import tqdm

from ..errors import UpgradeError
from ..formats.dcp.reader import METADATA
from ..formats.fairseq_file.shards import set_name
from ..formats.parts.find import whole_name
from ..formats.transformers.jobs import CONFIG, WEIGHTS
from ..storage.atomic import Destination
from ..storage.progress import Progress
from .archives import cache_folder, digest
from .downloads import ARCHIVE_NAME, BROKE_OFF, name_failure, name_status
from .folders import DICTIONARY_NAME, EXTENSIONS, one_of

_NAME = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?(?:/([^?]*))?", re.ASCII)
# Dictionaries, lists of languages, a speech task's configuration and tokenizers.
_READ_WITH_IT = re.compile(
    rf"{DICTIONARY_NAME.pattern}|(.*lang.*|(spm|vocab).*|merges)\.txt|config.*\.yaml|.*\.(spm|model)|bpecodes|code"
)
_READ_BY_TRANSFORMERS = re.compile(r"(.*config|.*vocab.*|tokenizer|added_tokens|special_tokens_map)\.json")
# What transformers' trainer saves beside a model.
_NO_MODEL = re.compile(r"(optimizer|scheduler|scaler|rng_state.*|training_args)\.\w+")


class _InALog(tqdm):
    """Stands for the library's progress bar, which is for terminals."""

    monitor_interval = 0  # no thread

    def __init__(self, desc: str = "", total: int | None = None, **_: Any) -> None:
        super().__init__(total=total, disable=True)
        self.update = Progress(f"downloading {desc}", total).update  # type: ignore[method-assign, assignment]


def _under(folder: str, name: str) -> bool:
    return name.startswith(f"{folder}/" if folder else "")


def _files_of(entry: str, names: Sequence[str]) -> list[str]:
    """Return the files of the checkpoint that `entry` is a file of, or the name of."""
    if entry.endswith((METADATA, ".distcp")):
        return [name for name in names if dirname(name) == dirname(entry) and name.endswith((METADATA, ".distcp"))]
    if index := re.fullmatch(r"(.*?)(?:-\d+-of-\d+(\.\w+)|(\.\w+)\.index\.json)", entry):
        stem, extension = re.escape(index[1]), re.escape(index[2] or index[3])
        return list(filter(re.compile(rf"{stem}(-\d+-of-\d+{extension}|{extension}\.index\.json)").fullmatch, names))
    alone = entry in names and whole_name(entry) == entry
    return [entry] if alone else [name for name in names if whole_name(entry) in (whole_name(name), set_name(name))]


def _checkpoints(names: Sequence[str]) -> list[str]:
    """Return one name for each checkpoint, judged by the names alone."""
    names = [name for name in names if not _NO_MODEL.fullmatch(basename(name))]
    found = [whole_name(name) for name in names if name.endswith((*EXTENSIONS, METADATA))]
    for folder in dict.fromkeys(map(dirname, names)):  # transformers has an order of preference among its files
        found += [path for name in WEIGHTS if (path := os.path.join(folder, name)) in names][:1]
    others = [name for name in names if re.fullmatch(rf"{ARCHIVE_NAME}|.*\.bin", name)]
    return list(dict.fromkeys(found or others))


def _choose(names: Sequence[str], path: str, link: str) -> list[str]:
    """Return the files to fetch. The checkpoint's own come last."""
    if archive := next((name for name in names if _under(name, path)), None):
        return [archive]
    is_folder = any(_under(path, name) for name in names)
    top = path if is_folder else dirname(path)
    found = _checkpoints([name for name in names if _under(top, name)])
    if is_folder and len(found) > 1:
        raise one_of([os.path.relpath(name, top or ".") for name in found], link.rstrip("/"))
    entry = path
    if is_folder or basename(path) == CONFIG:
        entry = next((name for name in found if is_folder or basename(name) in WEIGHTS), "")
    if not (own := _files_of(entry, names)):
        cause = "it holds no checkpoint" if is_folder else "the repository has no such file"
        raise UpgradeError(f"{cause}. Check the link against the repository's files.", path=link)
    foreign = {dirname(name) for name in found} - {dirname(entry)}
    near = (name for name in names if _under(top, name) and not any(_under(other, name) for other in foreign))
    patterns = [_READ_WITH_IT] if entry.endswith(EXTENSIONS) else [_READ_WITH_IT, _READ_BY_TRANSFORMERS]
    return [*(name for name in near if any(each.fullmatch(basename(name)) for each in patterns)), *own]


def _problem(error: Any, asked: bool) -> str:
    """`asked` is whether the hub has listed the repository."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    login = "Run `hf auth login`, or set HF_TOKEN."
    if "GatedRepoError" in kinds:
        return f"it needs a login that has accepted its terms. Accept them on its page. {login}"
    if "RepositoryNotFoundError" in kinds:
        return f"the hub has no such repository (404), or it is private and needs a login. Check the name. {login}"
    if "RevisionNotFoundError" in kinds:
        return "the repository has no such revision (404). Name a branch, a tag or a commit."
    for each in (error, error.__cause__):
        if (status := getattr(getattr(each, "response", None), "status_code", 0)) >= 400:
            return name_status(status, login)
    if "OfflineModeIsEnabled" in kinds:
        return "it is not in the cache, and HF_HUB_OFFLINE forbids a download. Unset that."
    if getattr(error, "errno", None):
        return f"can't be downloaded: {error.strerror}. Free some space, or set HF_HOME to another folder."
    return BROKE_OFF if asked else name_failure(error)


def from_hub(link: str) -> str:
    """Return the local path of a link. When the hub doesn't answer, the files of the last download serve."""
    if not (match := _NAME.fullmatch(link)) or ".." in link.split("/"):
        raise UpgradeError("a link to the hub is written hf://OWNER/REPOSITORY[@REVISION][/PATH].", path=link)
    repository, revision, path = match[1], match[2] and unquote(match[2]), (match[3] or "").strip("/")
    note = cache_folder() / f"hub-{digest((link, huggingface_hub.constants.ENDPOINT, os.getuid()))}.json"
    get, info = huggingface_hub.hf_hub_download, None
    shown: Any = {"tqdm_class": _InALog} if "tqdm_class" in inspect.signature(get).parameters else {}
    try:
        info = huggingface_hub.model_info(repository, revision=revision, timeout=30)
        names = _choose([each.rfilename for each in info.siblings or ()], path, link)
        files = [
            str(get(repository, name, revision=info.sha, **({} if sys.stderr.isatty() else shown))) for name in names
        ]
    except UpgradeError:
        raise
    except Exception as error:  # each release of the library has another HTTP client, with other errors
        with contextlib.suppress(OSError, ValueError):
            if info is None and all(map(os.path.exists, earlier := json.loads(note.read_text()))):
                return str(earlier[0])
        raise UpgradeError(_problem(error, info is not None), path=link) from None
    local = os.path.normpath(files[-1][: -len(names[-1])] + path)
    if os.path.isdir(local) and re.fullmatch(ARCHIVE_NAME, names[-1]):
        local = files[-1]  # a search of the folder would pass over it
    with contextlib.suppress(UpgradeError):  # the note only serves a later run without the hub
        Destination.of_file(str(note), force=True).write_text(json.dumps([local, *files]))
    return local
