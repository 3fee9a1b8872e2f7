"""Python imports this as it starts, in a process that has `tests.pretend_cuda.environment()`."""

import os

from tests import pretend_cuda

pretend_cuda.install(int(os.environ["PRETEND_CUDA_CARDS"]), triton=os.environ.get("TRITON_INTERPRET") == "1")
