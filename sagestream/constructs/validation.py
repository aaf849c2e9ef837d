"""Runs SageMaker's deployment rules over every finished template of the app."""

from typing import cast

import aws_cdk as cdk
import jsii
from constructs import Construct

from sagestream.template.reader import Template
from sagestream.template.rules import RULES, find_violations


@jsii.implements(cdk.IPolicyValidationPlugin)
class DeploymentRules:
    """Sees the templates as written, so escape hatches and a team's own SageMaker resources are covered too."""

    @classmethod
    def apply_to(cls, scope: Construct) -> None:
        app = cast(Construct, scope.node.root)
        if app.node.try_find_child("SagestreamRules") is None:
            Construct(app, "SagestreamRules")
            cdk.Validations.of(app).add_plugins(cls())

    @property
    def name(self) -> str:
        return "sagestream"

    @property
    def version(self) -> str | None:
        return None

    @property
    def rule_ids(self) -> list[str]:
        return list(RULES)

    def validate(self, context: cdk.IPolicyValidationContext) -> cdk.PolicyValidationPluginReport:
        violations = [
            cdk.PolicyViolation(
                rule_name=found.rule,
                description=found.message,
                severity="error",
                violating_resources=[
                    cdk.PolicyViolatingResource(resource_logical_id=found.logical_id, template_path=path, locations=[])
                ],
            )
            for path in context.template_paths
            for found in find_violations(Template.read(path))
        ]
        return cdk.PolicyValidationPluginReport(success=not violations, violations=violations)
