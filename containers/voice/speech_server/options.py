"""What a caller may choose for a stream, checked once at the edge."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from speech_server.errors import bad_request, shown

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 4_000, 384_000
_ALIASES = {"cmn": "zh", "iw": "he", "in": "id", "jv": "jw", "nb": "no", "fil": "tl"}
_TRADITIONAL = {"tw", "hk", "mo", "hant"}


class Checkpoint(BaseModel):
    """All that another instance needs to carry a stream on. Only `seconds` is public."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    seconds: float = Field(ge=0, le=1e9)
    heard: float = Field(default=0, ge=0, le=28)
    text: str = Field(default="", max_length=8000)
    tail: str = Field(default="", max_length=8000)
    written: str = Field(default="", max_length=8000)
    last: str = Field(default="", max_length=1)
    language: str | None = Field(default=None, max_length=8)
    established: bool = False

    @model_validator(mode="after")
    def _text_needs_audio(self) -> Self:
        if (self.text or self.tail or self.written) and self.heard < 0.03:
            raise ValueError("send a checkpoint back exactly as it was received")
        return self


class Options(BaseModel):
    """Other keys are ignored: `model` among them, since an endpoint has one."""

    model_config = ConfigDict(frozen=True)

    language: str | None = Field(default=None, max_length=35)
    prompt: str = Field(default="", max_length=2000)
    sample_rate: int = Field(default=16_000, ge=MIN_SAMPLE_RATE, le=MAX_SAMPLE_RATE)
    encoding: Literal["pcm16", "mulaw", "alaw"] = "pcm16"
    resumable: bool = False
    resume: Checkpoint | None = None

    @field_validator("encoding", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @property
    def _subtags(self) -> list[str]:
        return re.split("[-_]", (self.language or "").strip().lower())

    @property
    def whisper_language(self) -> str | None:
        code = self._subtags[0]
        return None if code in ("", "auto") else _ALIASES.get(code, code)

    @property
    def traditional(self) -> bool:
        return "hans" not in self._subtags and not _TRADITIONAL.isdisjoint(self._subtags[1:])

    def updated(self, fields: Mapping[str, Any], languages: Collection[str]) -> "Options":
        given = {key: value for key, value in fields.items() if value is not None or key == "language"}
        try:
            options = Options.model_validate(dict(self) | given)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))} is {shown(e['input'])}: {e['msg']}" for e in error.errors())
            raise bad_request("; ".join(problems)) from None
        if options.whisper_language not in (None, *languages):
            raise bad_request(
                f"Unknown language {shown(options.language)}. Leave it out to have it detected, "
                f"or use a code such as en or en-US. This model knows: {' '.join(sorted(languages))}."
            )
        return options
