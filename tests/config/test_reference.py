import re
import tomllib

import botocore.session
import pytest
from jsonschema import Draft202012Validator

from sagestream.config import INSTANCE_TYPES, Settings, SettingsError, load_settings
from sagestream.config.cuda import AMI_CUDA
from sagestream.config.keys import section_in, walk_fields
from sagestream.config.reference import generated_files, json_schema
from sagestream.resources import ROOT

PAGE = (ROOT / "docs/settings.md").read_text(encoding="utf-8")


def test_the_reference_and_the_schema_are_current():
    for path, content in generated_files().items():
        assert path.read_text(encoding="utf-8") == content, "Run `python -m sagestream.config.reference`."


def test_every_setting_is_described():
    assert [
        key for key, field in walk_fields(Settings) if not (field.description or section_in(field.annotation))
    ] == []


def test_the_schema_accepts_our_files_and_marks_mistakes():
    Draft202012Validator.check_schema(json_schema())
    validator = Draft202012Validator(json_schema())
    for path in [*ROOT.glob("environments/*.toml"), ROOT / "tests/support/everything.toml"]:
        validator.validate(tomllib.loads(path.read_text(encoding="utf-8")))
    wrong = {"voice": {"max_stream": 8, "canary_percent": 80}, "region": "Ireland"}
    assert len(list(validator.iter_errors(wrong))) == 3


def test_the_pages_examples_do_what_it_says(tmp_path):
    (path := tmp_path / "example.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert load_settings({"config": path}).triton.instance_type == "ml.g7e.2xlarge"
    command, _, output = re.search(r"```console\n(.*?)\n```", PAGE, re.DOTALL)[1].partition("\n")
    with pytest.raises(SettingsError) as caught:
        load_settings(dict(re.findall(r"-c (\S+)=(\S+)", command)))
    assert str(caught.value) == output


def test_sagemaker_offers_every_instance_type_and_ami_of_the_tables():
    variant = botocore.session.get_session().get_service_model("sagemaker").shape_for("ProductionVariant").members
    assert set(INSTANCE_TYPES) <= set(variant["InstanceType"].enum)
    assert set(AMI_CUDA) <= set(variant["InferenceAmiVersion"].enum)


def test_the_instance_table_agrees_with_ec2s_description():
    from moto.ec2.models.instance_types import INSTANCE_TYPES as described

    for name, instance in INSTANCE_TYPES.items():
        ec2 = described[name.removeprefix("ml.")]
        [gpu] = ec2["GpuInfo"]["Gpus"]
        assert (gpu["Count"], gpu["MemoryInfo"]["SizeInMiB"]) == (instance.gpus, instance.gpu_memory_mib), name
        assert ec2["MemoryInfo"]["SizeInMiB"] == instance.memory_gib * 1024, name
