"""The handler of DurableLogGroup, against moto's CloudWatch Logs and CloudFormation."""

import io
import json

import boto3
import pytest
from moto import mock_aws
from moto.cloudformation.models import cloudformation_backends

from sagestream.constructs import log_group_handler

NAME = "/aws/sagemaker/Endpoints/voice"
ARN = f"arn:aws:logs:us-east-1:123456789012:log-group:{NAME}"
# CloudFormation sends every value as text.
PROPERTIES = {"Name": NAME, "Arn": ARN, "RetentionDays": "7", "Keep": "false"}


@pytest.fixture
def send(monkeypatch):
    """Sends the handler an event while the stack is in the given state, and returns its reply."""
    replies = []

    def receive(request, timeout):
        replies.append(json.loads(request.data))
        return io.BytesIO()

    def send(kind, status="CREATE_IN_PROGRESS", old=None, **properties):
        cloudformation_backends["123456789012"]["us-east-1"].stacks[stack_id].status = status
        event = {"RequestType": kind, "StackId": stack_id, "RequestId": "1", "LogicalResourceId": "Logs"}
        event |= {"ResponseURL": "http://127.0.0.1:9/", "ResourceProperties": PROPERTIES | properties}
        event |= {"PhysicalResourceId": NAME, **({"OldResourceProperties": PROPERTIES | old} if old else {})}
        log_group_handler.handler(event, None)
        return replies.pop()

    monkeypatch.setattr(log_group_handler.urllib.request, "urlopen", receive)
    with mock_aws():
        body = json.dumps({"Resources": {}})
        stack_id = boto3.client("cloudformation").create_stack(StackName="Voice", TemplateBody=body)["StackId"]
        yield send


def groups():
    return {group["logGroupName"]: group for group in boto3.client("logs").describe_log_groups()["logGroups"]}


def test_the_log_survives_a_failed_first_deploy_and_does_not_block_the_next(send):
    logs = boto3.client("logs")
    assert send("Create")["Status"] == "SUCCESS"
    logs.create_log_stream(logGroupName=NAME, logStreamName="the-cause")
    assert send("Delete", "ROLLBACK_IN_PROGRESS")["Status"] == "SUCCESS"
    assert send("Create", RetentionDays="30")["Status"] == "SUCCESS"
    assert groups()[NAME]["retentionInDays"] == 30
    assert logs.describe_log_streams(logGroupName=NAME)["logStreams"][0]["logStreamName"] == "the-cause"


@pytest.mark.parametrize(
    ("status", "keep", "survives"),
    [
        ("DELETE_IN_PROGRESS", "false", False),
        ("DELETE_IN_PROGRESS", "true", True),
        ("UPDATE_ROLLBACK_COMPLETE_CLEANUP_IN_PROGRESS", "false", True),
    ],
)
def test_only_a_destroy_without_keep_data_deletes_it(send, status, keep, survives):
    send("Create", Keep=keep)
    assert send("Delete", status, Keep=keep)["Status"] == "SUCCESS"
    assert (NAME in groups()) == survives


def test_a_group_that_someone_deleted_does_not_block_the_destroy(send):
    assert send("Delete", "DELETE_IN_PROGRESS")["Status"] == "SUCCESS"


def test_tags_follow_the_settings(send):
    before, after = json.dumps({"team": "a", "gone": "x"}), json.dumps({"team": "b"})
    send("Create", TagsJson=before)
    assert send("Update", old={"TagsJson": before}, TagsJson=after)["Status"] == "SUCCESS"
    assert boto3.client("logs").list_tags_for_resource(resourceArn=ARN)["tags"] == {"team": "b"}


def test_a_failure_reaches_cloudformation_with_its_cause(send):
    reply = send("Create", Name="x" * 600)
    assert reply["Status"] == "FAILED"
    assert "InvalidParameterException" in reply["Reason"]
