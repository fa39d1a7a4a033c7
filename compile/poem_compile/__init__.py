"""Compile a network to an artifact. TVM, ONNX and PyTorch are imported only when they are needed."""

from poem_compile.driver import SelfTestError, compile, generate, package, to_onnx

__all__ = ["SelfTestError", "compile", "generate", "package", "to_onnx"]
