"""What the jobs are sent, and what names their results."""

import json
import re
import shutil

import pytest

from sagestream.artifacts import load_manifest, prefix_name
from sagestream.constructs.job_source import content_hash, default_base_image, files_in
from sagestream.resources import ROOT
from tests.support.synth import TRITON, VOICE, only, synthesized


@pytest.mark.parametrize("stack", [VOICE, TRITON])
def test_the_production_manifests_reach_the_job_under_the_prefix_that_the_model_reads(stack):
    assembly = synthesized()
    template = assembly.template(stack)
    (source,) = (
        project.properties["Source"]
        for project in template.of_type("AWS::CodeBuild::Project")
        if "stager" in project.properties["Source"]["BuildSpec"]
    )
    asset = assembly.path / f"asset.{re.search('[0-9a-f]{64}', json.dumps(source['Location']))[0]}"
    arguments = re.findall(r"(\w*)=(manifests/\S+\.toml)", source["BuildSpec"])
    prefix = f"models/{prefix_name({folder: load_manifest(asset / path) for folder, path in arguments})}/"
    assert only(template, "Custom::SagestreamWeights").properties["Prefix"] == prefix
    assert prefix in json.dumps(only(template, "AWS::SageMaker::Model").properties)


def test_an_images_tag_follows_its_source_and_base_but_not_litter_or_line_endings(tmp_path):
    context = shutil.copytree(ROOT / "containers/voice", tmp_path / "voice")

    def tag(base=None):
        return content_hash(files_in(context, "context"), base or default_base_image(context))

    original = tag()
    (context / ".DS_Store").write_text("litter")
    (context / "README.md").write_text("notes")
    (context / "Dockerfile").write_bytes((context / "Dockerfile").read_bytes().replace(b"\n", b"\r\n"))
    assert tag() == original
    assert tag("mirror/vllm:1") != original
    (context / "requirements.txt").rename(context / "renamed.txt")
    renamed = tag()
    (context / "renamed.txt").write_text("av==1")
    assert len({original, renamed, tag()}) == 3
