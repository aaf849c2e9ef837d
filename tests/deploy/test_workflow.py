"""The GitHub Actions workflow: linted, and its review step run as it is written, on two checkouts."""

import os
import runpy
import shutil
import subprocess

import pytest
import yaml

from tests.deploy.emulator.account import ROOT

WORKFLOW = ROOT / ".github/workflows/ci.yml"


def test_actionlint_and_shellcheck_pass():
    path = os.pathsep.join([str(ROOT / ".venvs/actionlint/bin"), os.environ["PATH"]])
    if not (shutil.which("actionlint", path=path) and shutil.which("shellcheck", path=path)):
        pytest.skip("needs actionlint and shellcheck, on the path or in .venvs/actionlint/bin")
    done = subprocess.run(["actionlint", WORKFLOW], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def checkout(folder, **environments):
    (folder / "environments").mkdir(parents=True)
    for name in ("app.py", "cdk.json"):
        shutil.copy(ROOT / name, folder)
    for name in ("stacks", ".venv", "node_modules", ".github"):
        (folder / name).symlink_to(ROOT / name)
    for name, text in environments.items():
        (folder / f"environments/{name}.toml").write_text(text)


@pytest.mark.timeout(1200)
def test_the_review_step_reports_each_environment_without_credentials_and_fails_on_a_refused_change(tmp_path):
    prod = (ROOT / "environments/prod.toml").read_text()
    checkout(tmp_path / "base", prod=prod, retired="")
    checkout(tmp_path / "head", prod=prod.replace('"ml.g5.12xlarge"', '"ml.g6.12xlarge"'), typo="keep_dta = true")
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["review"]["steps"]
    (script,) = (step["run"] for step in steps if step.get("name") == "Review each environment")
    environment = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    environment |= {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md"), "CI": "true"}
    # Leaving the defaults out saves two synths.
    script = script.replace("base head", "base head prod retired typo")
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (1, "")
    comment = (tmp_path / "comment.md").read_text()
    assert comment == (tmp_path / "summary.md").read_text()
    review, _, diff = comment.partition("<summary>cdk diff VoiceStreamingStack</summary>")
    assert "autoscaling=hold" in review.replace(' = "hold"', "=hold")
    assert "AWS::SageMaker::EndpointConfig" in diff
    assert "ml.g6.12xlarge" in diff
    assert "## retired\n\nIts file is removed" in comment
    assert "keep_data" in comment.partition("## typo\n\nIt does not synthesize")[2]


def test_long_diffs_are_cut_to_fit_a_comment_and_cannot_leave_their_code_block():
    review = runpy.run_path(str(ROOT / ".github/review.py"))
    sections = [review["Section"](f"## {name}", diffs={"Stack": "```\n@team\n" * 9000}) for name in ("a", "b", "c")]
    comment = review["comment"](sections)
    assert len(comment) < 65_536
    assert comment.count("\n````text\n") == comment.count("has all of it.]\n````\n") == 3
