import codecs
import subprocess
import sys

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from sagestream.cli import main
from sagestream.review import markdown, review
from sagestream.template import reader
from tests.support.synth import VOICE, only, voice_only

PROD = "env=prod"


def run(*arguments):
    return CliRunner().invoke(main, ["review", *map(str, arguments)])


def test_it_runs_with_no_credentials_and_loads_neither_the_cdk_nor_boto3():
    folder = str(voice_only().path)
    command = [sys.executable, "-X", "importtime", "-m", "sagestream", "review", folder, folder, "--title", "审查"]
    done = subprocess.run(command, env={"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert done.stdout.decode().startswith("## 审查\n")
    assert b"aws_cdk" not in done.stderr
    assert b"boto" not in done.stderr


def test_a_refused_change_fails_whatever_is_allowed_and_still_prints_the_review():
    head = voice_only(PROD, "voice.instance_type=ml.g6.12xlarge")
    result = run(voice_only(PROD).path, head.path, "--allow-data-loss")
    assert result.exit_code == 1
    assert "will be refused" in result.stdout


def test_a_loss_of_data_fails_unless_it_is_allowed():
    folders = voice_only(PROD).path, voice_only(PROD, "keep_data=false", "log_retention_days=7").path
    refused, allowed = run(*folders), run(*folders, "--allow-data-loss")
    assert (refused.exit_code, allowed.exit_code) == (1, 0)
    assert refused.stdout == allowed.stdout


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("manifest.json", None, "holds no manifest.json"),
        ("manifest.json", "{", "not valid JSON"),
        ("manifest.json", "[]", "not as `cdk synth` writes it"),
        ("manifest.json", "{}", "holds no stack"),
        (f"{VOICE}.template.json", None, "Cannot read"),
        (f"{VOICE}.template.json", '{"Resources": {"A": {}}}', "has no Type"),
        (f"{VOICE}.template.json", '{"Metadata": {"sagestream": {"settings": {"a": "{"}}}}', "not as `cdk synth`"),
    ],
)
def test_a_folder_that_is_not_a_synthesized_app_exits_with_2_and_says_why(edited, name, content, cause):
    head = edited(voice_only())
    (head / name).unlink() if content is None else (head / name).write_text(content)
    result = run(voice_only().path, head)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_the_apps_folder_stands_for_its_cdk_out_and_a_bom_does_no_harm(edited, tmp_path):
    head = edited(voice_only()).rename(tmp_path / "cdk.out")
    for path in head.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert "No change." in run(voice_only().path, tmp_path).stdout


def test_a_huge_change_still_fits_a_comment(edited):
    def widen(template):
        statements = only(template, "AWS::IAM::ManagedPolicy").get("PolicyDocument", "Statement")
        for row in range(200):
            names = [f"{row}-{column}-{'x' * 200}" for column in range(30)]
            statements.append({"Effect": "Allow", "Action": names, "Resource": names[:1]})
        only(template, reader.MODEL).properties["ModelName"] = "fixed"

    result = review(voice_only().path, edited(voice_only(), widen))
    assert len(result.markdown) < 65_536
    assert "will be refused" in result.markdown


@given(st.text(alphabet="`|\\*_<>[]()!@#$&~\n\r a:/"))
def test_any_value_stays_one_span_of_text_in_its_own_cell(value):
    source = markdown.table(["a", "b"], [[markdown.code(value), f"x{markdown.prose(value)}x"]])
    cells = [token.children for token in MarkdownIt().enable("table").parse(source) if token.type == "inline"]
    assert [[child.type for child in cell] for cell in cells[2:]] == [["code_inline"], ["text"]]
    assert cells[3][0].content.endswith("x")
