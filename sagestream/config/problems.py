"""How a mistake in the settings is reported."""

import difflib
import json
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    key: str
    value: object
    cause: str
    fix: str
    other_keys: tuple[str, ...] = ()
    """The other settings that the verdict rests on. If one of them could not be read, the verdict is withheld."""

    def __str__(self) -> str:
        value = json.dumps(self.value, ensure_ascii=False, default=str)
        return f"  {self.key} = {value}\n    {self.cause}\n    Fix: {self.fix}"


class SettingsError(ValueError):
    """Every mistake in the settings. `str()` gives the message to show."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(dict.fromkeys(map(str, problems)))
        count = "1 mistake" if len(self.problems) == 1 else f"{len(self.problems)} mistakes"
        super().__init__("\n\n".join([f"The settings have {count}:", *self.problems]))


def closest(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None
