"""Files behind http and https links, downloaded once into the cache. A download appears whole or not at all."""

from __future__ import annotations

import logging
import os
import re
import shutil
import tempfile
from http import HTTPStatus
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote

from ..errors import UpgradeError, printable
from ..formats.safetensors_file import read_tensors
from ..formats.torch_file.reader import LFS_POINTER, read_torch_file
from ..storage.atomic import sync
from ..storage.inputs import CUT, blaming
from ..storage.progress import Progress
from .archive_members import is_archive
from .archives import ELSEWHERE, alone_in, cache_folder, caching, digest, extracted
from .links import lacks_its_query, public

ARCHIVE_NAME = r".+?\.(?:tar|tar\.gz|tgz|tar\.bz2|tbz2|tar\.xz|txz|zip)"
# Zenodo and SourceForge end the link of a whole file with one of those two words.
_INTO_AN_ARCHIVE = re.compile(rf"([^/]+//[^/]+/{ARCHIVE_NAME})/(?!(?:content|download)$)(.*)")
_CHECKED, _SILENT_SECONDS = "checked", 60
BROKE_OFF = "the download broke off, and nothing was kept. Try again."


def name_status(status: int, login: str) -> str:
    """Return the problem that an HTTP status stands for. `login` tells how to log in."""
    told = f"{status} {next((each.phrase for each in HTTPStatus if each == status), '')}".strip()
    if status in (401, 403):
        return f"it needs a login, or the link has expired ({told}). {login}"
    if status in (404, 410):
        return f"the server has no such file ({told}). Check the link."
    return f"the server answered {told}. Try again later, or check the link."


def name_failure(error: BaseException) -> str:
    """Return why a request got no answer. The libraries' own messages quote the link, with its token."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    cause = getattr(error, "strerror", None) or type(error).__name__
    return f"the server can't be reached ({cause}). Check the link and the network, or download it elsewhere."


def check_room(size: int, folder: Path) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise UpgradeError(f"it would not fit on the disk: it has {size:,} bytes, and {free:,} are free. {ELSEWHERE}")


def _download(link: str, to: Any, name: str) -> None:
    import pooch  # type: ignore[import-untyped]
    import requests

    answers: list[Any] = []

    def write(data: bytes) -> None:
        if not to.tell():
            if data.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
                raise UpgradeError(
                    "it returns a web page (HTML), not a checkpoint. Give the link of the file itself or, if the "
                    "page asks for a login, download it in a browser."
                )
            if data.startswith(LFS_POINTER):
                raise UpgradeError("it returns a Git LFS pointer, not a checkpoint. Give the file's download link.")
            if "content-encoding" not in answers[-1].headers:  # or the length is that of the compressed stream
                progress.total = int(answers[-1].headers.get("content-length", 0))
                check_room(progress.total, Path(to.name).parent)
        progress.update(to.write(data))

    hooks = {"response": lambda answer, **_: answers.append(answer)}
    headers = {"Accept-Encoding": "identity"}
    get = pooch.HTTPDownloader(chunk_size=1 << 16, timeout=_SILENT_SECONDS, headers=headers, hooks=hooks)
    with Progress(f"downloading {name}") as progress:
        try:
            get(link, SimpleNamespace(write=write, flush=to.flush), None)
        except requests.HTTPError:
            login = "Put your login in ~/.netrc, or download it in a browser and name the file."
            problem = name_status(answers[-1].status_code, login)
        except (requests.RequestException, ValueError) as error:
            problem = BROKE_OFF if answers and answers[-1].status_code == 200 else name_failure(error)
        else:
            problem = BROKE_OFF if to.tell() < (progress.total or 0) else ""  # urllib3 1 doesn't check that
    if problem:  # raised out here, so that no traceback shows the library's error
        raise UpgradeError(problem)


def _check(file: str) -> None:
    """A server that sends no length can stop anywhere, and only the file's own structure shows that."""
    with blaming(file):
        if is_archive(file):
            extracted(file)
        elif file.endswith(".safetensors"):
            read_tensors(file, file)
        else:
            read_torch_file(file)


def _fetch(link: str, file: Path) -> None:
    if lacks_its_query(link):
        raise UpgradeError("its query was hidden when it was printed, and it is not in the cache. Give the whole link.")
    logging.getLogger("fairseq_ckpt_upgrade").info("Downloading %s to %s", printable(public(link)), printable(file))
    file.parent.mkdir(0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", dir=file.parents[1]) as staging:
        with open(partial := Path(staging, file.name), "wb") as stream:
            _download(link, stream, file.name)
        sync(partial)
        if not file.exists():  # without locks, another process may have been faster
            partial.rename(file)


def downloaded(link: str) -> str:
    """Return the local path of a link, which may continue into an archive. Any number of processes may ask at once."""
    place, mark, query = link.partition("#")[0].partition("?")
    place, inner = match.groups() if (match := _INTO_AN_ARCHIVE.fullmatch(place)) else (place, "")
    link = place + mark + query
    name = re.sub(r"[^\w.+-]|^\.", "_", unquote(public(place).rstrip("/").rpartition("/")[2]), flags=re.ASCII)[-100:]
    home = cache_folder() / f"{name[:50]}-{digest((public(link), os.getuid()))}"
    file = home / "download" / name
    if not (home / _CHECKED).exists() or not file.exists():
        with caching(public(link), "downloaded"), alone_in(home) as alone:
            for old in home.glob("*.partial") if alone else ():  # of interrupted runs
                shutil.rmtree(old, ignore_errors=True)
            try:
                if not file.exists():
                    _fetch(link, file)
                _check(str(file))
            except UpgradeError as error:
                if not (file.exists() and ELSEWHERE in error.problems[0]):  # it only lacks room to be extracted
                    shutil.rmtree(home if alone else file.parent, ignore_errors=True)
                problems = [BROKE_OFF if problem == CUT else problem for problem in error.problems]
                raise UpgradeError(*problems, path=public(link)) from None
            (home / _CHECKED).touch()
    return os.path.join(file, *filter(None, [unquote(inner)]))
