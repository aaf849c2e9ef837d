"""Run by CodeBuild: builds ./context, pushes it as IMAGE_URI, and leaves it there only if SageMaker can pull it."""

import base64
import json
import os
import re
import subprocess
import sys
from collections import deque
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError

DOCKER_SCHEMA_2 = "application/vnd.docker.distribution.manifest.v2+json"
ECR_REGISTRY = re.compile(r"\d{12}\.dkr\.ecr\.(?P<region>[a-z0-9-]+)\.amazonaws\.com(\.cn)?")
PLATFORM = "linux/amd64"
# BuildKit's own "ERROR: failed to solve" quotes the command of a failed step, but not what that command said.
STEP_ERROR = re.compile(r"#\d+ [\d.]+ (?P<said>(ERROR|error|E): .*)")


class BuildError(Exception):
    pass


def build(image_uri: str, base_image: str, registry_secret: str | None) -> None:
    registry, _, name = image_uri.partition("/")
    repository, _, tag = name.rpartition(":")
    ecr = boto3.client("ecr")
    if manifest_type(ecr, repository, tag) == DOCKER_SCHEMA_2:
        print(f"{image_uri} is already there.")
        return
    log_in_to_ecr(ecr, registry)
    log_in_for_base_image(base_image, registry_secret)
    # An attestation would turn the image into an OCI index, which SageMaker refuses.
    options = ["--platform", PLATFORM, "--provenance=false", "--output", "type=docker", "--progress", "plain"]
    docker("buildx", "build", *options, "--build-arg", f"BASE_IMAGE={base_image}", "--tag", image_uri, "context")
    platform = docker("image", "inspect", "--format", "{{.Os}}/{{.Architecture}}", image_uri)
    if platform != PLATFORM:
        raise BuildError(f"The image is for {platform}, but the instances need {PLATFORM}. Use such a base image.")
    # Tags are immutable, so an unusable image that an interrupted build left behind has to go first.
    untag(ecr, repository, tag)
    docker("push", image_uri)
    if (pushed := manifest_type(ecr, repository, tag)) != DOCKER_SCHEMA_2:
        untag(ecr, repository, tag)
        raise BuildError(f"The pushed manifest is {pushed}, but SageMaker needs {DOCKER_SCHEMA_2}. It was removed.")
    print(f"Pushed and verified {image_uri}")


def manifest_type(ecr: Any, repository: str, tag: str) -> str | None:
    try:
        details = ecr.describe_images(repositoryName=repository, imageIds=[{"imageTag": tag}])["imageDetails"]
    except ecr.exceptions.ImageNotFoundException:
        return None
    return str(details[0].get("imageManifestMediaType")) if details else None


def untag(ecr: Any, repository: str, tag: str) -> None:
    if manifest_type(ecr, repository, tag) not in (None, DOCKER_SCHEMA_2):
        ecr.batch_delete_image(repositoryName=repository, imageIds=[{"imageTag": tag}])


def log_in_to_ecr(ecr: Any, registry: str) -> None:
    token = ecr.get_authorization_token()["authorizationData"][0]["authorizationToken"]
    username, _, password = base64.b64decode(token).decode().partition(":")
    docker("login", "--username", username, "--password-stdin", registry, stdin=password)


def log_in_for_base_image(base_image: str, secret: str | None) -> None:
    host, slash, _ = base_image.partition("/")
    is_docker_hub = not slash or not re.search(r"[.:]|^localhost$", host) or host in ("docker.io", "index.docker.io")
    if match := ECR_REGISTRY.fullmatch(host):
        log_in_to_ecr(boto3.client("ecr", region_name=match["region"]), host)
    elif secret:
        try:
            fields = {key.lower(): str(value).strip() for key, value in json.loads(secret).items()}
            username, password = fields["username"], fields.get("password") or fields["accesstoken"]
        except (ValueError, KeyError, AttributeError):
            raise BuildError('The registry secret must be JSON: {"username": "...", "password": "..."}.') from None
        docker("login", "--username", username, "--password-stdin", *([] if is_docker_hub else [host]), stdin=password)


def docker(*arguments: str, stdin: str = "") -> str:
    """Shows the output as it comes, and returns its last line."""
    last_lines: deque[str] = deque(maxlen=200)
    pipe = subprocess.PIPE
    with subprocess.Popen(
        ["docker", *arguments], stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        assert process.stdin and process.stdout
        process.stdin.write(stdin)
        process.stdin.close()
        for line in filter(str.strip, process.stdout):
            print(line, end="", flush=True)
            last_lines.append(line.strip())
    if process.returncode:
        raise BuildError(f"docker {arguments[0]} failed: {explain(list(last_lines))}")
    return last_lines[-1] if last_lines else ""


def explain(lines: list[str]) -> str:
    if any(re.search(r"toomanyrequests|429 Too Many Requests", line) for line in lines):
        return "the registry limits anonymous pulls. Set image.registry_secret, or set image.base to a mirror."
    said = [match["said"] for line in lines if (match := STEP_ERROR.fullmatch(line))]
    summaries = [line for line in lines if line.lower().startswith("error")]
    return " ".join(said[-1:] + (summaries or lines)[-1:]) or "it printed nothing"


if __name__ == "__main__":
    try:
        build(os.environ["IMAGE_URI"], os.environ["BASE_IMAGE"], os.environ.pop("REGISTRY_SECRET", None))
    except (BuildError, BotoCoreError, ClientError, OSError) as error:
        # One line with this mark is what the deploy quotes from the build log.
        sys.exit(f"ERROR: {error}")
