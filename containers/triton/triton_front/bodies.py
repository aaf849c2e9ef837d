"""The JSON requests, and what is wrong with one that is refused."""

import base64
import binascii
import json
import re
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator

from triton_front.errors import ApiError

MAX_BODY_BYTES = 6 << 20
"""SageMaker's limit."""
MAX_PAIRS = 256
MAX_TEXT_CHARACTERS = 20_000
MAX_QUESTION_CHARACTERS = 4_000

_SHAPES = 'Send {"text_a", "text_b"}, {"pairs": [[a, b], ...]}, {"image", "question"} or a KServe v2 request.'
_DATA_URL = re.compile(rb"\s*data:[^,]{0,200};base64,", re.IGNORECASE)


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be blank")
    return text


Text = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS), AfterValidator(_not_blank)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: Any = None
    """Accepted and ignored, as on the voice endpoint: the fields say which model is meant."""


class Pair(_Body):
    text_a: Text
    text_b: Text


class Pairs(_Body):
    pairs: list[tuple[Text, Text]] = Field(min_length=1, max_length=MAX_PAIRS)


class Question(_Body):
    image: bytes = Field(min_length=1)
    question: Annotated[str, Field(max_length=MAX_QUESTION_CHARACTERS), AfterValidator(_not_blank)]
    max_tokens: int | None = Field(default=None, ge=1)
    stream: bool | None = False

    @field_validator("image", mode="before")
    @classmethod
    def _decode(cls, image: object) -> object:
        if isinstance(image, bytes) and not image.isascii():
            return image  # A binary KServe request may hold the file itself.
        if not isinstance(image, str | bytes):
            raise ValueError("must be a string: the file in base64, or a data: URL")
        return _from_base64(image.encode(errors="replace") if isinstance(image, str) else image)


def _from_base64(text: bytes) -> bytes:
    """Accepts line breaks, the URL-safe alphabet and missing padding."""
    if text.lower().startswith((b"http://", b"https://", b"s3://")):
        raise ApiError("bad_image", "The endpoint fetches nothing from the network. Send the image itself, in base64.")
    if header := _DATA_URL.match(text):
        text = text[header.end() :]
    text = text.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except binascii.Error as error:
        raise ApiError("bad_image", f"The image is not base64 ({error}). Send the file's bytes in base64.") from None


Body = TypeVar("Body", bound=_Body)


def load_json(data: bytes) -> dict[str, Any]:
    if not data.strip():
        raise ApiError("bad_request", f"The body is empty. {_SHAPES}")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError("bad_request", f"The body is not JSON in UTF-8 ({error}). {_SHAPES}") from None
    if not isinstance(document, dict):
        raise ApiError("bad_request", f"The body is not a JSON object. {_SHAPES}")
    return document


def parse(document: dict[str, Any]) -> Pair | Pairs | Question:
    if "pairs" in document:
        return validate(Pairs, document)
    if "text_a" in document or "text_b" in document:
        return validate(Pair, document)
    if "image" in document or "question" in document:
        return validate(Question, document)
    raise ApiError("bad_request", f"The body has none of the known fields. {_SHAPES}")


def validate(kind: type[Body], document: dict[str, Any]) -> Body:
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        fields = ", ".join(name for name in kind.model_fields if name != "model")
        raise ApiError("bad_request", f"{describe(error)}. This request's fields are {fields}.") from None


def describe(error: ValidationError) -> str:
    """The first few problems, without the caller's values."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))[:60]}: {problem['msg'].removeprefix('Value error, ')}"
        for problem in error.errors(include_input=False, include_url=False)[:4]
    )
