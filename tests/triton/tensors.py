"""KServe v2 bodies, built and read by NVIDIA's own client."""

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import np_to_triton_dtype


def request(inputs, outputs=(), *, binary):
    """The body, and the content type that SageMaker needs with it."""
    tensors = []
    for name, values in inputs.items():
        column = np.array(values, dtype=np.int32 if isinstance(values[0], int) else object).reshape(-1, 1)
        tensor = InferInput(name, list(column.shape), np_to_triton_dtype(column.dtype))
        tensors.append(tensor.set_data_from_numpy(column, binary_data=binary))
    wanted = [InferRequestedOutput(name, binary_data=binary) for name in outputs]
    body, length = InferenceServerClient.generate_request_body(tensors, wanted or None)
    binary_type = f"application/vnd.sagemaker-triton.binary+json;json-header-size={length}"
    return body, binary_type if length else "application/json"


def output(name, body, content_type):
    length = content_type.partition("json-header-size=")[2]
    result = InferenceServerClient.parse_response_body(body, header_length=int(length) if length else None)
    return [value.decode() if isinstance(value, bytes) else value for value in result.as_numpy(name).ravel().tolist()]
