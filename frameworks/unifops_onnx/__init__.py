"""The ONNX plugin. The ops take ndonnx arrays and add to their graph; this package saves, runs and joins graphs."""

from unifops_onnx.export import cache_argument, export, session
from unifops_onnx.framework import ONNX, reshape
from unifops_onnx.fused import fused_nodes
from unifops_onnx.merging import merge

__all__ = ["ONNX", "cache_argument", "export", "fused_nodes", "merge", "reshape", "session"]
