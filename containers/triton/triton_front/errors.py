_STATUSES = {
    "bad_request": 400,
    "bad_image": 400,
    "not_found": 404,
    "model_disabled": 404,
    "too_large": 413,
    "busy": 429,
    "internal_error": 500,
    "not_ready": 503,
    "going_away": 503,
    "timeout": 504,
}


class ApiError(Exception):
    """Reaches the caller as {"error", "code"}."""

    def __init__(self, code: str, message: str) -> None:
        # SageMaker passes on 2,048 characters of an error's body, and cut JSON would not parse.
        super().__init__("".join(each if each.isprintable() else " " for each in message[:900]))
        self.code = code
        self.status = _STATUSES[code]

    def body(self) -> dict[str, str]:
        return {"error": str(self), "code": self.code}


class FatalError(Exception):
    """Ends the container, with this message as the last line of its log."""
