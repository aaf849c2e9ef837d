import json
import shutil

import pytest

from sagestream.review import review
from sagestream.template.reader import Template
from tests.support.synth import VOICE, voice_only


@pytest.fixture
def compare():
    """Reviews the voice stack as two lists of `-c` pairs make it."""
    return lambda base, head: review(voice_only(*base).path, voice_only(*head).path)


@pytest.fixture
def edited(tmp_path):
    """A copy of a synthesized app, after `edit(template)`: what an escape hatch or another version would make."""

    def make(assembly, edit=None, edit_artifact=None):
        folder = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        shutil.copytree(assembly.path, folder, ignore=shutil.ignore_patterns("asset.*"))
        if edit:
            template = Template.read(path := folder / f"{VOICE}.template.json")
            edit(template)
            path.write_text(json.dumps(template.body))
        if edit_artifact:
            manifest = json.loads((path := folder / "manifest.json").read_bytes())
            edit_artifact(manifest["artifacts"][VOICE])
            path.write_text(json.dumps(manifest))
        return folder

    return make
