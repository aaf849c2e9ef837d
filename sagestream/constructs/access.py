"""What the endpoint may do, and who may call it."""

from aws_cdk import aws_iam as iam
from constructs import Construct

from sagestream.config import Settings
from sagestream.constructs.grants import acknowledge, allow
from sagestream.constructs.log_group import DurableLogGroup

# AWS's sources disagree on which of these a bidirectional stream is checked against.
INVOKE_ACTIONS = [
    "sagemaker:InvokeEndpoint",
    "sagemaker:InvokeEndpointWithResponseStream",
    "sagemaker:InvokeEndpointWithBidirectionalStream",
]

_NETWORK_INTERFACE_ACTIONS = [
    "ec2:CreateNetworkInterface",
    "ec2:CreateNetworkInterfacePermission",
    "ec2:DeleteNetworkInterface",
    "ec2:DeleteNetworkInterfacePermission",
    "ec2:DescribeDhcpOptions",
    "ec2:DescribeNetworkInterfaces",
    "ec2:DescribeSecurityGroups",
    "ec2:DescribeSubnets",
    "ec2:DescribeVpcEndpoints",
    "ec2:DescribeVpcs",
]


def make_execution_role(scope: Construct, settings: Settings, logs: DurableLogGroup) -> iam.Role:
    role = iam.Role(scope, "Role", assumed_by=iam.ServicePrincipal("sagemaker.amazonaws.com"))
    log_actions = ["logs:CreateLogGroup", "logs:CreateLogStream", "logs:DescribeLogStreams", "logs:PutLogEvents"]
    allow(role, log_actions, f"{logs.arn}:*", wildcard="Each instance writes a log stream of its own.")
    role.add_to_policy(
        iam.PolicyStatement(
            actions=["cloudwatch:PutMetricData"],
            resources=["*"],
            conditions={"StringLike": {"cloudwatch:namespace": ["*SageMaker*", "*sagemaker*", "sagestream"]}},
        )
    )
    acknowledge(role, "AwsSolutions-IAM5[Resource::*]", "PutMetricData takes no resource; a condition limits it.")
    if settings.vpc:
        reason = "SageMaker creates a network interface for each instance, so their ids are not known."
        allow(role, _NETWORK_INTERFACE_ACTIONS, "*", wildcard=reason)
    return role


def make_invoke_policy(scope: Construct, settings: Settings, endpoint_arn: str) -> iam.CfnManagedPolicy:
    statement = {"Effect": "Allow", "Action": INVOKE_ACTIONS, "Resource": endpoint_arn}
    policy = iam.CfnManagedPolicy(
        scope,
        "InvokePolicy",
        policy_document={"Version": "2012-10-17", "Statement": [statement]},
        roles=sorted({arn.rpartition("/")[2] for arn in settings.invoker_role_arns}) or None,
    )
    # cfn-lint does not know the bidirectional action.
    policy.add_metadata("cfn-lint", {"config": {"ignore_checks": ["W3037"]}})
    return policy
