"""An AWS account on loopback: ministack with IAM enforced, plus the SageMaker and CodeBuild that it lacks."""
