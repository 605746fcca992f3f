"""Drop-in torch functions that run tunekit's kernels, forward and backward."""

from tunekit.ops._layer_norm import layer_norm
from tunekit.ops._matmul import linear, matmul
from tunekit.ops._softmax import softmax

__all__ = ["layer_norm", "linear", "matmul", "softmax"]
