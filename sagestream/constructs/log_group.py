"""A log group that outlives a failed first deploy without blocking the next one.

CloudFormation's own either deletes the log, with the cause in it, or keeps it and then collides with its name.
"""

import json
from pathlib import Path
from typing import cast

import aws_cdk as cdk
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from constructs import Construct

from sagestream.config import Settings
from sagestream.constructs.grants import allow
from sagestream.template.reader import DURABLE_LOG_GROUP

_HANDLER = Path(__file__).with_name("log_group_handler.py")
_PROVIDER_ID = "LogGroupProvider"
_ACTIONS = [
    "logs:AssociateKmsKey",
    "logs:CreateLogGroup",
    "logs:DeleteLogGroup",
    "logs:DisassociateKmsKey",
    "logs:PutRetentionPolicy",
    "logs:TagResource",
    "logs:UntagResource",
]


class DurableLogGroup(Construct):
    """Created or adopted on deploy. Deleted only by a destroy, and then only without `keep_data`."""

    def __init__(self, scope: Construct, id: str, *, name: str, settings: Settings) -> None:
        super().__init__(scope, id)
        self.name = name
        self.arn = f"arn:{cdk.Aws.PARTITION}:logs:{cdk.Aws.REGION}:{cdk.Aws.ACCOUNT_ID}:log-group:{name}"
        provider = _Provider.of(cdk.Stack.of(self), settings)
        provider.manage(name, self.arn)
        resource = cdk.CfnResource(
            self,
            "Resource",
            type=DURABLE_LOG_GROUP,
            properties={
                "ServiceToken": provider.function.attr_arn,
                "ServiceTimeout": 300,
                "Name": name,
                "Arn": self.arn,
                "RetentionDays": settings.log_retention_days,
                "Keep": settings.keep_data,
                **({"KmsKeyArn": settings.kms_key_arn} if settings.kms_key_arn else {}),
                **({"TagsJson": json.dumps(settings.tags, sort_keys=True)} if settings.tags else {}),
            },
        )
        resource.node.add_dependency(provider)

    @staticmethod
    def names_in(stack: cdk.Stack) -> list[str]:
        provider = stack.node.try_find_child(_PROVIDER_ID)
        return cast(_Provider, provider).names if provider else []


class _Provider(Construct):
    """One function for all of a stack's groups."""

    @classmethod
    def of(cls, stack: cdk.Stack, settings: Settings) -> "_Provider":
        return cast(_Provider, stack.node.try_find_child(_PROVIDER_ID)) or cls(stack, settings)

    def __init__(self, stack: cdk.Stack, settings: Settings) -> None:
        super().__init__(stack, _PROVIDER_ID)
        self.names: list[str] = []
        key = settings.kms_key_arn
        own_log = logs.CfnLogGroup(self, "Log", retention_in_days=settings.log_retention_days, kms_key_id=key)
        self._role = iam.Role(self, "Role", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"))
        allow(self._role, ["logs:CreateLogStream", "logs:PutLogEvents"], own_log.attr_arn)
        allow(self._role, ["cloudformation:DescribeStacks"], cdk.Aws.STACK_ID)
        if key:
            allow(self._role, ["kms:DescribeKey"], key)
        self.function = lambda_.CfnFunction(
            self,
            "Function",
            role=self._role.role_arn,
            runtime="python3.14",
            handler="index.handler",
            timeout=120,
            code=lambda_.CfnFunction.CodeProperty(zip_file=_HANDLER.read_text(encoding="utf-8")),
            logging_config=lambda_.CfnFunction.LoggingConfigProperty(log_group=own_log.ref),
        )

    def manage(self, name: str, arn: str) -> None:
        self.names.append(name)
        allow(self._role, _ACTIONS, arn, f"{arn}:*", wildcard="Most actions name a log group with a trailing :*.")
