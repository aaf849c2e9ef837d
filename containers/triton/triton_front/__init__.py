"""The server that SageMaker talks to. It starts Triton, routes to its ensembles, bounds queues and maps errors."""
