import json

import pytest
from cfnlint.api import lint_file

from tests.support.synth import EVERYTHING, TRITON, VOICE, synthesized

ENVIRONMENTS = [(), ("env=dev",), ("env=staging",), ("env=prod",), (EVERYTHING,)]


@pytest.mark.parametrize("pairs", ENVIRONMENTS)
def test_cdk_nag_the_cdks_own_validator_and_the_deployment_rules_find_nothing(pairs):
    assert [(found["ruleName"], found["description"]) for found in synthesized(*pairs).reported()] == []


@pytest.mark.parametrize("pairs", ENVIRONMENTS)
@pytest.mark.parametrize("stack", [VOICE, TRITON])
def test_cfn_lint_finds_nothing(pairs, stack):
    found = lint_file(synthesized(*pairs).path / f"{stack}.template.json")
    assert list(map(str, found)) == []


@pytest.mark.parametrize("pairs", ENVIRONMENTS)
def test_each_exception_to_cdk_nag_is_one_finding_on_one_construct_with_a_reason(pairs):
    exceptions = [
        (path, rule, reason)
        for file in synthesized(*pairs).path.glob("*.metadata.json")
        for path, entries in json.loads(file.read_bytes()).items()
        for entry in entries
        if entry["type"] == "aws:cdk:acknowledged-rules"
        for rule, reason in entry["data"].items()
    ]
    assert exceptions
    for path, rule, reason in exceptions:
        assert path.count("/") > 1, "an exception on a whole stack would hide new findings"
        assert "IAM5" not in rule or "[Resource::" in rule
        assert len(reason.split()) >= 4
