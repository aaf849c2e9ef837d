"""The real program, the production manifest and a real model, against moto's S3."""

import hashlib
import json
import os
import subprocess
import sys
import threading

import boto3
from huggingface_hub import HfApi

from sagestream.artifacts import STAGER
from tests.support.wsgi import moto_app, serving

MODEL = "openai/whisper-tiny"


class WatchedS3:
    """Records writes, and can hang in the middle of a multipart upload."""

    def __init__(self):
        self.moto = moto_app()
        self.writes = []
        self.hanging, self.released = threading.Event(), threading.Event()

    def __call__(self, environ, start_response):
        if "partNumber=2" in environ["QUERY_STRING"].split("&") and not self.released.is_set():
            self.hanging.set()
            self.released.wait(120)
            start_response("503 Service Unavailable", [])
            return []
        if environ["REQUEST_METHOD"] in ("PUT", "POST") and "partNumber" not in environ["QUERY_STRING"]:
            self.writes.append(environ["PATH_INFO"].rpartition("/")[2])
        return self.moto(environ, start_response)


def test_a_killed_staging_resumes_and_ends_with_a_verified_complete_prefix():
    watched = WatchedS3()
    with serving(watched) as url:
        s3 = boto3.client("s3", endpoint_url=url)
        s3.create_bucket(Bucket="whisper-weights")
        manifest = STAGER.parent / "whisper-large-v3.toml"
        command = [sys.executable, STAGER, "--to", "s3://whisper-weights/models", manifest, "--use", MODEL]
        environment = os.environ | {"AWS_ENDPOINT_URL": url}

        def names(prefix=""):
            objects = s3.list_objects_v2(Bucket="whisper-weights", Prefix=prefix)["Contents"]
            return {item["Key"].rpartition("/")[2] for item in objects}

        with subprocess.Popen(command, env=environment) as killed:
            while killed.poll() is None and not watched.hanging.wait(0.1):
                pass
            killed.kill()
        watched.released.set()
        assert watched.hanging.is_set()
        before = names()
        assert "config.json" in before
        assert not before & {"model.safetensors", "staged.json"}

        watched.writes.clear()
        uri = subprocess.check_output(command, env=environment, text=True).strip()
        assert not before & set(watched.writes)
        assert watched.writes[-1] == "staged.json"

        assert uri.endswith("/")
        prefix = uri.removeprefix("s3://whisper-weights/")

        def read(name):
            return s3.get_object(Bucket="whisper-weights", Key=prefix + name)["Body"].read()

        record = json.loads(read("staged.json"))["models"][""]
        assert names(prefix) == {*record["files"], "staged.json"}
        assert "README.md" not in record["files"]
        for name, file in record["files"].items():
            assert hashlib.sha256(read(name)).hexdigest() == file["sha256"]
        assert record["resolved_revision"] == HfApi().model_info(MODEL).sha
        (published,) = (file for file in HfApi().list_repo_tree(MODEL) if file.path == "model.safetensors")
        assert record["files"]["model.safetensors"]["sha256"] == published.lfs.sha256

        watched.writes.clear()
        assert subprocess.check_output(command, env=environment | {"HF_HUB_OFFLINE": "1"}, text=True).strip() == uri
        assert watched.writes == []
