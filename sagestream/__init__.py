"""Real-time speech, vision and similarity endpoints on Amazon SageMaker."""
