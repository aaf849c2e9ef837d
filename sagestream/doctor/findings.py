"""What a check reports, and the rule that a check which could not be made is unknown, never passed or failed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from botocore.exceptions import BotoCoreError, ClientError


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Finding:
    status: Status
    check: str
    detail: str
    fix: str = ""
    excerpt: tuple[str, ...] = ()
    """Lines quoted from a log."""


def error_code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def is_denied(error: ClientError) -> bool:
    return error_code(error).startswith(("AccessDenied", "Unauthorized", "AuthorizationError", "403"))


def guarded(check: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    try:
        yield from findings
    except ClientError as error:
        reason = f"you may not call {error.operation_name}" if is_denied(error) else str(error)
        yield Finding(Status.UNKNOWN, check, f"Not checked: {reason}.")
    except BotoCoreError as error:
        yield Finding(Status.UNKNOWN, check, f"Not checked: {error}.")
