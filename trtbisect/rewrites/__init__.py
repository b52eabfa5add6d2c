"""Rewrites: ONNX to ONNX, a file each. `fixes.cures` has their order."""
