"""Which files of a survey are finished: a line of JSON for each, in the folder of results."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from poem_runtime.errors import PoemError

NAME = ".poem-survey.jsonl"


def state_of(file: str | Path) -> list[int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder, self._entries = folder, {}  # type: ignore[var-annotated]
        with suppress(OSError), (folder / NAME).open("rb") as file:
            for line in file:
                with suppress(ValueError, LookupError, TypeError):  # a line that an interruption cut short
                    entry = json.loads(line)
                    self._entries[entry["target"]] = entry

    def wrote(self, target: Path) -> bool:
        """Whether the file is as an earlier run left it."""
        entry = self._entries.get(self._name(target))
        return entry is not None and entry["written"] == state_of(target)

    def summary(self, target: Path, recipe: str) -> dict[str, Any] | None:
        """What was recorded for a result that `recipe`, a digest of all that decides it, would give again."""
        entry = self._entries.get(self._name(target))
        return entry["summary"] if entry and entry["recipe"] == recipe and self.wrote(target) else None

    def record(self, target: Path, written: list[int] | None, recipe: str, summary: dict[str, Any]) -> None:
        entry = {"target": self._name(target), "written": written, "recipe": recipe, "summary": summary}
        try:
            with (self._folder / NAME).open("a") as file:
                file.write(f"\n{json.dumps(entry)}")
        except OSError as error:
            raise PoemError(f"cannot write {self._folder / NAME}: {error.strerror or error}") from error

    def _name(self, target: Path) -> str:
        return target.relative_to(self._folder).as_posix()
