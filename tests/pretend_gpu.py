"""Has unifops take torch's CPU tensors for a GPU's, whose indices it must not look at."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

import unifops
from unifops.cuda.launch import H200
from unifops.registry import load_framework


@contextmanager
def pretend_gpu():
    framework = load_framework("torch")
    describe = framework.describe
    with ExitStack() as stack:
        stack.enter_context(patch.object(framework, "describe", lambda arrays: ("cuda", *describe(arrays)[1:])))
        stack.enter_context(patch.object(framework, "find_device", lambda name: torch.device("cpu")))
        stack.enter_context(patch.object(framework.triton, "gpu", lambda array: H200))
        yield stack.enter_context(unifops.explain())  # which also keeps the CPU kernels' calls from being replayed
