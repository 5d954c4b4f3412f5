"""Imported models: an ONNX graph, from a file or traced from torch, as an `Architecture`.

Nodes with weights become quantkit's layers, common operators run on its kernels, and ONNX Runtime runs the rest.
"""
