"""Who gains and who loses which permission."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from sagestream.review.change import Change
from sagestream.review.markdown import code, codes
from sagestream.template.reader import POLICIES, Resource, Template, as_list, dig, text

_RESOURCE_POLICIES = {
    "AWS::IAM::Role": "AssumeRolePolicyDocument",
    "AWS::S3::BucketPolicy": "PolicyDocument",
    "AWS::ECR::Repository": "RepositoryPolicyText",
    "AWS::KMS::Key": "KeyPolicy",
    "AWS::SNS::TopicPolicy": "PolicyDocument",
    "AWS::SQS::QueuePolicy": "PolicyDocument",
}


class Permission(NamedTuple):
    who: str
    verb: str
    action: str
    target: str
    condition: str


def permission_rows(change: Change) -> list[list[str]]:
    """One row for each holder and set of actions. Additions come first."""
    before, after = set(_permissions(change.base)), set(_permissions(change.head))
    rows = []
    for sign, permissions in (("Added", after - before), ("Removed", before - after)):
        actions = defaultdict(list)
        for who, verb, action, target, condition in sorted(permissions):
            actions[who, verb, condition, target].append(action)
        targets: dict[tuple[str, str, str, tuple[str, ...]], list[str]] = defaultdict(list)
        for (who, verb, condition, target), names in actions.items():
            targets[who, verb, condition, tuple(names)] += [target] if target else []
        for (who, verb, condition, shared), places in targets.items():
            where = codes(places) + (f" if {code(condition)}" if condition else "")
            rows.append([sign, code(who), f"{verb} {codes(shared)}".strip(), where])
    return rows


def _permissions(template: Template) -> Iterator[Permission]:
    for policy in template.of_type(*POLICIES):
        holders = [each for key in ("Roles", "RoleName", "Users", "Groups") for each in as_list(policy.get(key))]
        names = [_name(template, holder) for holder in holders]
        if policy.type == "AWS::IAM::ManagedPolicy":
            names.append(f"holders of {_label(policy)}")
        for name in names:
            yield from _statements(template, policy.get("PolicyDocument"), name)
    for role in template.of_type("AWS::IAM::Role", "AWS::IAM::User", "AWS::IAM::Group"):
        for inline in as_list(role.get("Policies")):
            yield from _statements(template, dig(inline, "PolicyDocument"), _label(role))
        for verb, key in (("the policy", "ManagedPolicyArns"), ("the boundary", "PermissionsBoundary")):
            yield from (Permission(_label(role), verb, _name(template, arn), "", "") for arn in as_list(role.get(key)))
    for resource in template.of_type(*_RESOURCE_POLICIES):
        yield from _statements(template, resource.get(_RESOURCE_POLICIES[resource.type]), None, _label(resource))


def _statements(template: Template, document: Any, who: str | None, itself: str = "") -> Iterator[Permission]:
    def listed(statement: dict[str, Any], key: str) -> list[str]:
        names = []
        for prefix, value in (("", statement.get(key)), ("all but ", statement.get(f"Not{key}"))):
            values = value.values() if key == "Principal" and isinstance(value, dict) else [value]
            names += [prefix + _name(template, each) for inner in values for each in as_list(inner)]
        return names

    for statement in as_list(dig(document, "Statement")):
        verb = "deny" if statement.get("Effect") == "Deny" else ""
        condition = json.dumps(statement["Condition"], sort_keys=True) if "Condition" in statement else ""
        for holder in [who] if who else listed(statement, "Principal"):
            for action in listed(statement, "Action"):
                for target in listed(statement, "Resource") or [itself]:
                    yield Permission(holder, verb, action, target, condition)


def _name(template: Template, value: Any) -> str:
    """With construct paths for logical ids, and without the parts of an ARN that every one has."""
    name = text(value).replace("${AWS::Partition}", "aws").replace("${AWS::Region}:${AWS::AccountId}", "…")
    for resource in template.named_in(value):
        for reference in (f"${{{resource.id}}}", f"${{{resource.id}.Arn}}"):
            name = name.replace(reference, _label(resource))
    return name


def _label(resource: Resource) -> str:
    path = dig(resource.body, "Metadata", "aws:cdk:path")
    return str(path).partition("/")[2].removesuffix("/Resource") if path else resource.id
