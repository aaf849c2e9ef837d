"""Lambda handler of DurableLogGroup. It is inlined into the template, so it imports nothing from the library."""

import json
import urllib.request
from typing import Any

import boto3


def handler(event: dict[str, Any], context: Any) -> None:
    properties = event["ResourceProperties"]
    status, reason = "SUCCESS", ""
    try:
        if event["RequestType"] == "Delete":
            delete(properties, event["StackId"])
        else:
            create_or_adopt(properties, event.get("OldResourceProperties", {}))
    except Exception as error:  # Without an answer, CloudFormation would wait for its timeout.
        status, reason = "FAILED", f"Log group {properties['Name']}: {error}"[:1000]
    reply = {key: event[key] for key in ("StackId", "RequestId", "LogicalResourceId")}
    reply |= {"Status": status, "Reason": reason, "PhysicalResourceId": properties["Name"]}
    if event["RequestType"] == "Delete":
        reply["PhysicalResourceId"] = event["PhysicalResourceId"]
    request = urllib.request.Request(
        event["ResponseURL"], json.dumps(reply).encode(), {"Content-Type": ""}, method="PUT"
    )
    urllib.request.urlopen(request, timeout=30).close()


def create_or_adopt(properties: dict[str, str], earlier: dict[str, str]) -> None:
    logs, name = boto3.client("logs"), properties["Name"]
    try:
        logs.create_log_group(logGroupName=name)
    except logs.exceptions.ResourceAlreadyExistsException:
        print(f"Adopting {name}")
    logs.put_retention_policy(logGroupName=name, retentionInDays=int(properties["RetentionDays"]))
    if key := properties.get("KmsKeyArn"):
        logs.associate_kms_key(logGroupName=name, kmsKeyId=key)
    elif earlier.get("KmsKeyArn") and earlier["Name"] == name:
        logs.disassociate_kms_key(logGroupName=name)
    if tags := json.loads(properties.get("TagsJson", "{}")):
        logs.tag_resource(resourceArn=properties["Arn"], tags=tags)
    dropped = json.loads(earlier.get("TagsJson", "{}")).keys() - tags.keys()
    if dropped and earlier["Name"] == name:
        logs.untag_resource(resourceArn=properties["Arn"], tagKeys=sorted(dropped))


def delete(properties: dict[str, str], stack_id: str) -> None:
    """Only when the stack itself is being destroyed: after a rollback, the log holds the cause."""
    if str(properties["Keep"]).lower() == "true":
        return
    [stack] = boto3.client("cloudformation").describe_stacks(StackName=stack_id)["Stacks"]
    if stack["StackStatus"] == "DELETE_IN_PROGRESS":
        logs = boto3.client("logs")
        try:
            logs.delete_log_group(logGroupName=properties["Name"])
        except logs.exceptions.ResourceNotFoundException:
            print(f"{properties['Name']} is already gone")
