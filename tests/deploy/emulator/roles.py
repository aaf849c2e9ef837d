"""Services act under the roles that the template gives them, so a missing permission fails the deploy."""

import threading
import time

import boto3

_sessions_are_not_thread_safe = threading.Lock()


def client(service, credentials=None):
    with _sessions_are_not_thread_safe:
        return boto3.client(service, **(credentials or {}))


def assume(role_arn):
    from ministack.core.lambda_runtime import execution_credentials

    account = role_arn.split(":")[4]
    holder = {"FunctionArn": f"arn:aws:lambda:us-east-1:{account}:function:service", "Role": role_arn}
    return {name.lower(): value for name, value in execution_credentials(holder).items()}


def write_log(credentials, group, stream, lines):
    logs = client("logs", credentials)
    logs.create_log_stream(logGroupName=group, logStreamName=stream)
    events = [{"timestamp": int(time.time() * 1000), "message": line} for line in lines if line]
    logs.put_log_events(logGroupName=group, logStreamName=stream, logEvents=events)
