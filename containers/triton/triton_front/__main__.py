"""The container's entrypoint. SageMaker runs it with the single argument `serve`."""

import asyncio
import logging
import sys
import tempfile
from pathlib import Path

from pydantic import ValidationError
from pydantic_settings import SettingsError

from triton_front.errors import FatalError
from triton_front.server import serve
from triton_front.settings import Settings


def _load_settings() -> Settings:
    try:
        return Settings()
    except SettingsError as error:
        raise FatalError(f"Bad environment: {error}. It must be a JSON object.") from None
    except ValidationError as error:
        problems = [
            f"{str(problem['loc'][0]).upper()}={problem['input']}: {problem['msg']}"
            if problem["loc"]
            else problem["msg"].removeprefix("Value error, ")
            for problem in error.errors()
        ]
        raise FatalError(f"Bad environment: {'; '.join(problems)}") from None


def main() -> None:
    if sys.argv[1:] != ["serve"]:
        sys.exit("Usage: python3 -m triton_front serve")
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
    try:
        with tempfile.TemporaryDirectory(prefix="triton-front-") as work_dir:
            asyncio.run(serve(_load_settings(), Path(work_dir)))
    except FatalError as error:
        sys.exit(f"ERROR: {error}")


if __name__ == "__main__":
    main()
