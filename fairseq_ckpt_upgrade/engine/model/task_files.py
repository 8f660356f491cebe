"""The files that a model's task reads, made from its symbols, and the settings under which it reads them."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...catalog import tasks
from ...catalog.family import LABELS
from ...catalog.renamed import DICTIONARY_SETTINGS
from ...checkpoint.objects import map_values
from ...checkpoint.symbols import SPECIALS, Vocabulary
from ...checkpoint.value import Checkpoint
from ...formats.transformers.jobs import DATA_CONFIG
from ...vocabulary.data_folder import DataFolder, dictionary_names, folders_beside, has_no_pair
from ...vocabulary.surroundings import as_list, symbols_in
from ...vocabulary.text_files import Entry, dictionary_text, read_entries, read_yaml

MODEL, CONFIG_YAML = "model.pt", "config.yaml"


def _lines(vocabulary: Vocabulary, settings: Mapping[str, Any]) -> list[str]:
    """Return the symbols that the dictionary file must list, so that the stored task arrives at these rows."""
    symbols = [*(vocabulary.words or ()), *vocabulary.languages, *vocabulary.tail][len(SPECIALS) :]
    task = tasks.task_of(settings)
    del symbols[: len(task.lead) if task else 0]
    by_task = [*vocabulary.languages, *vocabulary.tail]
    if task is not None:
        languages = [task.spelling.format(code) for code in vocabulary.codes] if task.has_languages else []
        by_task = [*languages, *task.tail]
    start = len(symbols) - len(by_task)
    whatever_their_spelling = task and task.has_languages and vocabulary.tail == task.tail
    return symbols[:start] if whatever_their_spelling or symbols[start:] == by_task else symbols


def _is_plain_name(name: str) -> bool:
    """A stored language or label becomes part of a file's name."""
    return bool(re.fullmatch(r"(input0/|label/)?\w[\w.+@-]{0,99}", name)) and name not in (MODEL, CONFIG_YAML)


def language_settings(settings: Mapping[str, Any], vocabulary: Vocabulary | None) -> dict[str, Any]:
    """Return the changes after which the stored task appends these languages, and needs no file to do so."""
    task = tasks.task_of(settings)
    codes = tasks.without_blocks(vocabulary.codes) if vocabulary else []
    if not (codes and task and task.langs):
        return {}
    if task.langs is str:
        return {"langs": ",".join(codes), **({task.switch: True} if task.switch else {})}
    pairs = tasks.listed(settings.get("lang_pairs"))
    kept = [pair for pair in pairs if set(pair.split("-")) <= set(codes)] or [f"{codes[0]}-{codes[-1]}"]
    return {"langs": codes, "lang_dict": None, **({} if kept == pairs else {"lang_pairs": ",".join(kept)})}


@dataclass
class TaskFiles:
    """`checkpoint` has the rows that `vocabularies` name. `sources` are the files that their old words came from."""

    checkpoint: Checkpoint
    data: DataFolder | None
    vocabularies: Mapping[str, Vocabulary]
    sources: Mapping[str, str]
    same_rows: bool = True
    # Frequencies for the words that no source has.
    counts: Mapping[str, int] = field(default_factory=dict)
    # The other files that were read.
    read: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.task = tasks.task_of(self.checkpoint.settings) or tasks.Task()
        found = {k: v for k, v in (self.data.changes if self.data else {}).items() if k.endswith("_lang")}
        # The sides of a task that inferred its languages need some names.
        unnamed = has_no_pair({**self.checkpoint.settings, **found}, self.task)
        self._pair = {"source_lang": "source", "target_lang": "target"} if unnamed else found
        self.settings = {**self.checkpoint.settings, **self._pair}
        own = os.path.basename(next(iter(self.data.dictionaries.values()), "")) if self.data else ""
        self.names = dictionary_names(
            {**self.settings, "vocab_filename": own if _is_plain_name(own) else "dict.txt"}, self.task
        )

    def _dictionary(self, side: str, vocabulary: Vocabulary) -> bytes:
        lines = list(vocabulary.words or ()) if side == LABELS else _lines(vocabulary, self.settings)
        if (source := self.sources.get(side)) and self.same_rows:
            data = Path(source).read_bytes()
            # A file with one clean line for each symbol is copied, which spares parsing a large one again.
            if data.count(b"\n") == len(lines) and data.startswith(lines[0].encode()) and b"\n\n" not in data:
                if data.endswith(b"\n") and b"\r" not in data:
                    return data
        known = {**self.counts, **dict(read_entries(source) if source else ())}
        return dictionary_text(Entry(symbol, known.get(symbol, 1)) for symbol in lines).encode()

    @functools.cached_property
    def dictionaries(self) -> dict[str, bytes]:
        """The text of each side whose words are known. A task with several sets of labels has them in its state."""
        held = [symbols_in(each) for each in as_list(self.checkpoint.task_state.get("dictionaries"))]
        if len(labels := tasks.label_sets(self.settings)) > 1:
            sides = ["target", *(f"labels {label}" for label in labels[1:])]
            return {s: self._dictionary("", Vocabulary.of_symbols(each)) for s, each in zip(sides, held) if each}
        made: dict[tuple[Vocabulary, bool], bytes] = {}
        for side, known in self.vocabularies.items():
            if known.words and (known, side == LABELS) not in made:
                made[known, side == LABELS] = self._dictionary(side, known)
        return {side: made[known, side == LABELS] for side, known in self.vocabularies.items() if known.words}

    def fit(self, data: DataFolder) -> bool:
        """True if the folder has all that the task reads, with the known symbols in their rows."""

        def symbols(text: bytes) -> list[bytes]:
            return [line.rpartition(b" ")[0] for line in text.split(b"\n") if line.strip()]

        for side, path in () if data.lacking else data.dictionaries.items():
            if (ours := self.dictionaries.get(side)) and (theirs := Path(path).read_bytes()) != ours:
                if symbols(theirs)[: len(symbols(ours)) if side == LABELS else None] != symbols(ours):
                    return False
        return not data.lacking

    def _usual_names(self, side: str, shared: bool) -> list[str]:
        """Return the names under which other tasks, and the task's other language pairs, look for a dictionary."""
        if side not in ("source", "target"):
            return [] if side == LABELS or side.startswith("labels ") else [f"dict.{side}.txt"]
        sides = ("source", "target") if shared else (side,)
        pairs = [pair.split("-") for pair in tasks.listed(self.settings.get("lang_pairs"))]
        codes = [c for s in sides for c in (self.settings.get(f"{s}_lang"), *(p[-(s == "target")] for p in pairs)) if c]
        return [
            *(["dict.txt"] if shared else []),
            *(f"dict.{code}.txt" for code in codes or ([] if shared else [side])),
        ]

    def _configuration(self) -> dict[str, bytes]:
        """Return a speech task's YAML file without the paths in it, and the files that it names and that are here."""
        import yaml

        record, data = self.checkpoint.provenance, self.data
        if data is None or not os.path.isfile(data.config or ""):
            if imported := record and record.foreign.get(DATA_CONFIG):
                return {CONFIG_YAML: yaml.safe_dump({**imported, "vocab_filename": self.names["target"]}).encode()}
            return {}
        folder, found = data.path, {}

        def relative(value: Any) -> Any:
            name = os.path.basename(value) if isinstance(value, str) else ""
            wanted = _is_plain_name(name) and name not in self.names.values()
            places = (os.path.join(folder, each) for each in (name, value) if wanted)
            # Only what lies in the data folder is passed on, whatever else the file names.
            inside = (path for path in places if os.path.realpath(path).startswith(os.path.realpath(folder) + os.sep))
            if path := next(filter(os.path.isfile, inside), None):
                found[name] = path
            return name if path or (name and os.path.isabs(value)) else value

        content = map_values(
            {key: v for key, v in read_yaml(str(data.config)).items() if key != "audio_root"}, relative
        )
        content.update(zip(["vocab_filename"], self.names.values()))
        self.read += [str(data.config), *found.values()]
        copies = {name: Path(path).read_bytes() for name, path in found.items()}
        return {**copies, CONFIG_YAML: yaml.safe_dump(content, allow_unicode=True).encode()}

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        """By name, all that can be made."""
        shared = len({known for side, known in self.vocabularies.items() if side != LABELS}) <= 1
        files = self._configuration() if self.task.config else {}
        files.update({self.names[side]: text for side, text in self.dictionaries.items() if side in self.names})
        for side, text in self.dictionaries.items():
            files = {**dict.fromkeys(self._usual_names(side, shared), text), **files}
        for side, path in self.data.dictionaries.items() if self.data and self.same_rows else ():
            # The dictionary of a side whose rows we can't tell, such as an adaptive softmax's, goes as it is.
            its_own = os.path.isabs(self.data.path) or self.data.path in folders_beside(self.checkpoint)  # type: ignore[union-attr]
            if its_own and side in self.names and os.path.isfile(path) and side not in self.vocabularies:
                files.setdefault(self.names[side], Path(path).read_bytes())
                self.read.append(path)
        return {name: data for name, data in sorted(files.items()) if _is_plain_name(name) or name == CONFIG_YAML}

    @property
    def lacking(self) -> list[str]:
        wanted = [*([CONFIG_YAML] if self.task.config else []), *self.names.values()]
        return [name for name in dict.fromkeys(wanted) if name not in self.files]

    def settings_for(self, folder: str) -> dict[str, Any]:
        """Return the changes after which the task reads `files` in that folder, and nothing outside it."""
        changes = {**self._pair, "data": folder, **({self.task.config: CONFIG_YAML} if self.task.config else {})}
        named = [self.task.folder, *(key for keys in DICTIONARY_SETTINGS.values() for key in keys)]
        changes.update({key: None for key in named if self.settings.get(key)})
        if self.settings.get("fixed_dictionary") and os.path.isabs(folder):  # it also serves pairs that it never saw
            changes["fixed_dictionary"] = os.path.join(folder, "dict.txt")
        listed = self.settings.get("lang_dict")
        return {**changes, **language_settings(self.settings, self.vocabularies.get("target") if listed else None)}


def write_files(files: Mapping[str, bytes], folder: Path, advance: object = None) -> None:
    """Equal files are linked, since a dictionary may have a name for each of 200 languages."""
    first: dict[bytes, Path] = {}
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(KeyError, OSError):  # not every file system has links
            os.link(first[data], folder / name)
            continue
        (folder / name).write_bytes(data)
        first[data] = folder / name


def languages_text(vocabulary: Vocabulary) -> bytes:
    return "".join(f"{code}\n" for code in tasks.without_blocks(vocabulary.codes)).encode()
