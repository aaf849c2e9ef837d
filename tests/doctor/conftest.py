"""An account in moto. Hooks in botocore supply what moto lacks, cut replies into pages and deny calls."""

import json
from types import SimpleNamespace

import boto3
import botocore.handlers
import pytest
from botocore.loaders import Loader
from click.testing import CliRunner
from moto import mock_aws

from sagestream.cli import main

ROLE = "arn:aws:iam::123456789012:role/serving"
BUILDS = "Concurrently running builds for Linux/Large environment"
LOADER = Loader()


def endpoint_quota(instance_type):
    return f"{instance_type} for endpoint usage"


class Report:
    def __init__(self, result):
        assert result.exception is None or isinstance(result.exception, SystemExit), result.exception
        self.exit_code, self.text = result.exit_code, result.output

    def __getitem__(self, check):
        """The check's status, and all that is printed for it, on one line."""
        entries = self.text.replace("\n" + " " * 11, " ").splitlines()
        (entry,) = (entry for entry in entries if entry[11:].startswith(f"{check}: "))
        return " ".join(entry.split())


class Aws:
    def __init__(self):
        types = ("ml.g5.12xlarge", "ml.g6e.2xlarge")
        self.quotas = {f"unrelated {number}": 1 for number in range(250)}
        self.quotas |= {endpoint_quota(name): 8 for name in types} | {BUILDS: 60}
        self.default_quotas = {}
        self.denied, self.calls, self.replies = set(), [], {}
        self._examining = False

    def set_quota(self, instance_type, value):
        self.quotas[endpoint_quota(instance_type)] = value

    def doctor(self, *arguments):
        self._examining = True
        try:
            return Report(CliRunner().invoke(main, ["doctor", *arguments]))
        finally:
            self._examining = False

    def add_endpoint(self, name, instance_type="ml.g5.12xlarge", count=1):
        sagemaker = boto3.client("sagemaker")
        sagemaker.create_model(ModelName=name, ExecutionRoleArn=ROLE)
        variant = {"VariantName": "v", "ModelName": name, "InstanceType": instance_type, "InitialInstanceCount": count}
        sagemaker.create_endpoint_config(EndpointConfigName=name, ProductionVariants=[variant])
        sagemaker.create_endpoint(EndpointName=name, EndpointConfigName=name)

    def add_stack(self, name, endpoint=None, count=1):
        resources = {"Topic": {"Type": "AWS::SNS::Topic"}}
        boto3.client("cloudformation").create_stack(StackName=name, TemplateBody=json.dumps({"Resources": resources}))
        summaries = [{"ResourceType": "AWS::SNS::Topic", "ResourceStatus": "CREATE_COMPLETE"}] * 3
        if endpoint:
            self.add_endpoint(endpoint, count=count)
            arn = f"arn:aws:sagemaker:us-east-1:123456789012:endpoint/{endpoint}"
            summaries.append(summaries[0] | {"ResourceType": "AWS::SageMaker::Endpoint", "PhysicalResourceId": arn})
        self.page("ListStackResources", "StackResourceSummaries", summaries)

    def page(self, operation, key, items, size=2):
        def reply(request):
            start = int(request.get("NextToken", 0))
            return {key: items[start : start + size]} | (
                {"NextToken": str(start + size)} if items[start + size :] else {}
            )

        self.replies[operation] = reply

    def remember(self, params, context, **_):
        context["request"] = dict(params)

    def intercept(self, model, context, **_):
        if not self._examining:
            return None
        self.calls.append(model.name)
        if model.name in self.denied or ("*" in self.denied and model.name != "GetCallerIdentity"):
            return SimpleNamespace(status_code=403), {"Error": {"Code": "AccessDeniedException", "Message": "No."}}
        for operation, quotas in (
            ("ListServiceQuotas", self.quotas),
            ("ListAWSDefaultServiceQuotas", self.default_quotas),
        ):
            listed = [{"QuotaName": name, "QuotaCode": "L-1", "Value": float(value)} for name, value in quotas.items()]
            self.page(operation, "Quotas", listed, size=100)
        if reply := self.replies.get(model.name):
            return SimpleNamespace(status_code=200), reply(context["request"])
        return None


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """Bootstrapped, empty, and with quota for the default settings."""
    aws = Aws()
    hooks = [("before-parameter-build", aws.remember), ("before-call", aws.intercept)]
    monkeypatch.chdir(tmp_path)
    # Each session would otherwise parse every service's description again.
    monkeypatch.setattr("botocore.session.create_loader", lambda search_path: LOADER)
    # moto's list of instance types ends before the g5.
    monkeypatch.setattr("moto.sagemaker.models.FakeEndpointConfig.validate_instance_type", lambda *_: None)
    with mock_aws():
        monkeypatch.setattr(botocore.handlers, "BUILTIN_HANDLERS", [*botocore.handlers.BUILTIN_HANDLERS, *hooks])
        boto3.client("ssm").put_parameter(Name="/cdk-bootstrap/hnb659fds/version", Value="28", Type="String")
        yield aws
    assert all(call.startswith(("Describe", "Get", "Head", "List")) for call in aws.calls)
    assert not {"GetSecretValue", "GetObject"} & set(aws.calls)
