"""ONNX models for tests, and rewriting them in this process."""

import numpy
import onnx

from regraft._config.rule_set import engine_of, standard_dialects
from regraft._onnx import calls
from regraft._onnx.exporter import export_model
from regraft._onnx.files import ModelFile
from regraft._onnx.importer import import_model
from regraft._verify.models import rewrite_text


def model(text, opset=21, ir_version=10):
    return onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["" : {opset}, "com.microsoft" : 1]>\n{text}'
    )


def rewritten(given, rules, folder):
    """As `regraft rewrite` does it, but with no process to start."""
    onnx.save(given, folder / "in.onnx")
    source = import_model(ModelFile(str(folder / "in.onnx")))
    text, _ = rewrite_text(engine_of(rules), "in.onnx", source.text)
    export_model(source, standard_dialects().parse(text), str(folder / "out.onnx"))
    return onnx.load(folder / "out.onnx")


def outputs(given, inputs):
    path_or_bytes = given.SerializeToString() if isinstance(given, onnx.ModelProto) else str(given)
    return calls.start_session(path_or_bytes).run(None, inputs)


def assert_same(actual, expected, tolerance=0):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    elif tolerance and getattr(expected, "dtype", numpy.dtype(int)).kind == "f":
        scale = numpy.abs(expected[numpy.isfinite(expected)]).max(initial=0)
        allowed = max(tolerance, 4 * numpy.finfo(expected.dtype).eps) * scale
        numpy.testing.assert_allclose(actual, expected, atol=allowed, strict=True)
    else:
        numpy.testing.assert_array_equal(actual, expected, strict=True)


def operators(graph):
    """In order, with those of subgraphs after their node's, and without Constant."""
    found = []
    for node in graph.node:
        found += [node.op_type] * (node.op_type != "Constant")
        found += [op for each in node.attribute if each.HasField("g") for op in operators(each.g)]
    return found
