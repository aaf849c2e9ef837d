"""Live speech to text with Whisper, behind SageMaker's container contract."""
