"""Which class each of a survey's codes stands for, from rules such as `5,4,3=vegetation` and `delft:1=other|tree`."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from poem_runtime.errors import PoemError
from poem_runtime.format.description import LARGEST_CODE

_RULE = re.compile(r"(?:(?P<folder>[^=]+):)?(?P<codes>\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)(?:=(?P<names>.+))?")


@dataclass(frozen=True)
class Rule:
    folder: str  # it holds only for scans in a folder, or a file, of this name; empty for all
    codes: tuple[int, ...]
    names: tuple[str, ...]  # a point with one of the codes is of one of these classes; none ignores it

    def covers(self, path: PurePath) -> bool:
        return not self.folder or f"/{self.folder}/" in f"/{path.with_suffix('').as_posix()}/{path.name}/"


def parse(text: str | int, *, naming: bool) -> Rule:
    found = _RULE.fullmatch(re.sub(r"\s*([,=|:])\s*", r"\1", str(text).strip()))
    if not found or (found["names"] and not naming) or "" in (found["names"] or "-").split("|"):
        form = "CODES=NAME, as in 2=ground or 3-5=vegetation" if naming else "CODES, as in 0 or 64-255"
        raise PoemError(f"cannot read {text!r}; write {form}, with FOLDER: in front for one folder alone")
    codes: list[int] = []
    for span in found["codes"].split(","):
        first, last = int(span.partition("-")[0]), int(span.rpartition("-")[2])
        if not first <= last <= LARGEST_CODE:
            raise PoemError(f"{text!r}: a range of codes must rise, and end at {LARGEST_CODE:,} at the most")
        codes += range(first, last + 1)
    names = (found["names"] or str(codes[0])).split("|") if naming else ()
    return Rule((found["folder"] or "").strip("/"), tuple(codes), tuple(names))


class Classes:
    """A rule for a folder overrides one for all, and among equals ignoring overrides naming."""

    def __init__(self, named: Sequence[Rule], ignored: Sequence[Rule]) -> None:
        self.rules = sorted([*named, *ignored], key=lambda rule: bool(rule.folder))
        meanings: dict[tuple[str, int], tuple[str, ...]] = {}
        for rule in named:
            for code in rule.codes:
                if meanings.setdefault((rule.folder, code), rule.names) != rule.names:
                    raise PoemError(f"the code {code} is given to two classes")
        written: dict[str, int] = {}
        for rule in self.rules:
            if len(rule.names) == 1:
                written.setdefault(rule.names[0], rule.codes[0])
        if strangers := [name for rule in named for name in rule.names if name not in written]:
            raise PoemError(f"the class {strangers[0]!r} has no code of its own")
        if len(set(written.values())) < len(written):
            raise PoemError("two classes would be written with the same code; list another code first for one")
        self.labels, self.codes = tuple(written), tuple(written.values())

    @classmethod
    def as_found(
        cls, codes: Collection[int], names: Mapping[int, str], merged: Mapping[int, int], ignored: Sequence[Rule]
    ) -> "Classes":
        """A class for each code that occurs, but for those that a benchmark merges."""
        kept = sorted({merged.get(code, code) for code in codes})
        aliases = {code: [other for other in merged if merged[other] == code] for code in kept}
        return cls([Rule("", (code, *aliases[code]), (names.get(code, str(code)),)) for code in kept], ignored)

    def meanings(self, path: PurePath | None = None) -> dict[int, tuple[int, ...]]:
        """The classes that each code may be, in one scan or else where no folder has a rule of its own."""
        rules = [rule for rule in self.rules if (rule.covers(path) if path else not rule.folder)]
        found = {code: tuple(map(self.labels.index, rule.names)) for rule in rules for code in rule.codes}
        return {code: labels for code, labels in found.items() if labels}

    @property
    def aliases(self) -> tuple[tuple[int, int], ...]:
        """(code, class) for the codes that are merged into a class with another."""
        plain = ((code, labels[0]) for code, labels in self.meanings().items() if len(labels) == 1)
        return tuple((code, label) for code, label in plain if code not in self.codes)
