"""Reads synthesized templates and checks them against SageMaker's rules. Nothing here imports the CDK."""
