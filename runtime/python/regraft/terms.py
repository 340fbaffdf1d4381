"""The parts of a `regraft.Graph`. Numbers, strings, lists and None stand for themselves, and `...`
for the unknown."""

from regraft._ir.terms import GraphName, Node, Size, TensorType, UnrankedType, Value, Word

__all__ = ["GraphName", "Node", "Size", "TensorType", "UnrankedType", "Value", "Word"]
