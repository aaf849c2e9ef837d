"""What `sagestream init` writes, and what it leaves alone. test_installed.py runs the result."""

import json
import subprocess
import sys

from click.testing import CliRunner

from sagestream.cli import main
from tests.support.rehearsal import ROOT


def init(folder):
    return CliRunner().invoke(main, ["init", str(folder)])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_app_is_this_projects_own(tmp_path):
    app = tmp_path / "new" / "my app"
    assert init(app).exit_code == 0
    for name in ("app.py", "package-lock.json", "stacks/voice_streaming.py", "environments/prod.toml"):
        assert (app / name).read_bytes() == (ROOT / name).read_bytes()


def test_the_cdk_finds_the_python_that_has_sagestream_with_nothing_activated(tmp_path):
    init(tmp_path)
    (tmp_path / "app.py").write_text("import sys; print(sys.prefix)")
    command = json.loads((tmp_path / "cdk.json").read_text())["app"]
    ran = subprocess.check_output(command, shell=True, cwd=tmp_path, env={"PATH": "/usr/bin:/bin"}, text=True)
    assert ran.strip() == sys.prefix


def test_an_existing_app_is_left_untouched(tmp_path):
    (tmp_path / "app.py").write_text("mine")
    before = contents(tmp_path)
    result = init(tmp_path)
    assert result.exit_code == 1 and "already has app.py" in result.output
    assert contents(tmp_path) == before


def test_a_new_repositorys_own_files_are_kept(tmp_path):
    for name in ("README.md", ".gitignore"):
        (tmp_path / name).write_text("mine")
    result = init(tmp_path)
    assert result.exit_code == 0 and (tmp_path / "cdk.json").exists()
    assert (tmp_path / "README.md").read_text() == (tmp_path / ".gitignore").read_text() == "mine"
    assert "Kept your .gitignore. It should list: .venv/" in result.output


def test_a_file_where_a_folder_must_go_stops_it_before_anything_is_written(tmp_path):
    (tmp_path / "stacks").write_text("mine")
    before = contents(tmp_path)
    result = init(tmp_path)
    assert result.exit_code == 1 and "already has stacks" in result.output
    assert contents(tmp_path) == before
