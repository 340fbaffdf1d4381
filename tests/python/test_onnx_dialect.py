"""The ONNX dialect, held against the onnx package's own node tests and onnxruntime."""

import collections
import re
import warnings

import numpy
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import regraft
from conftest import slow
from onnx_models import assert_same, outputs, rewritten
from regraft._config.rule_set import engine_of
from regraft._engine import evaluate
from regraft._ir.terms import TensorType, UnrankedType
from regraft._onnx.files import ModelFile
from regraft._onnx.importer import import_model
from regraft._onnx.literals import DTYPES, PLAIN
from regraft._onnx.signatures import dialect_text
from regraft._verify.models import rewrite_text

EVERY = pytest.mark.parametrize("every", [7, slow(1)])


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(collect_testcases(None), key=lambda case: case.name)


def inputs_of(case):
    given = zip(case.model.graph.input, case.data_sets[0][0], strict=True)
    return {info.name: as_array(x) for info, x in given}


def as_array(given):
    if isinstance(given, onnx.TensorProto):
        return numpy_helper.to_array(given)
    return numpy.asarray(given) if numpy.isscalar(given) else given


def outputs_or_none(model, inputs):
    onnxruntime.set_seed(0)
    try:
        return outputs(model, inputs)
    except Exception:
        return None


def meaning(graph, opsets):
    """Each output as a tree of calls, whatever the names, order and spelling of defaults."""

    def trees(graph, outer, depth):
        known = outer | {given.name: (depth, i) for i, given in enumerate(graph.input)}
        known |= {tensor.name: content(tensor) for tensor in graph.initializer}
        for node in graph.node:
            attributes = {each.name: attribute(each, known, depth) for each in node.attribute}
            if node.op_type == "Constant":
                (value,) = attributes.values()
                known[node.output[0]] = value if "value" in attributes else literal(value)
                continue
            version = opsets[node.domain]
            if onnx.defs.has(node.op_type, version, node.domain):
                schema = onnx.defs.get_schema(node.op_type, version, node.domain)
                defaults = {n: a.default_value for n, a in schema.attributes.items()}
                filled = {n: attribute(a, known, depth) for n, a in defaults.items() if a.type}
                attributes = filled | attributes
            operands = "|".join(str(known[name]) if name else "" for name in node.input)
            call = (
                node.domain,
                node.op_type,
                operands.rstrip("|"),
                str(sorted(attributes.items())),
            )
            known |= {name: hash((call, i)) for i, name in enumerate(node.output)}
            if node.op_type == "Identity":
                known[node.output[0]] = known[node.input[0]]
        return [known[output.name] for output in graph.output]

    def attribute(given, known, depth):
        if given.HasField("g"):
            return trees(given.g, known, depth + 1)
        return content(given.t) if given.HasField("t") else onnx.helper.get_attribute_value(given)

    def literal(value):
        array = numpy.array(value)
        return content(numpy_helper.from_array(array.astype("f") if array.dtype == "d" else array))

    def content(tensor):
        return tensor.data_type, list(tensor.dims), str(numpy_helper.to_array(tensor).tolist())

    return trees(graph, {}, 0)


def test_the_signatures_are_those_of_the_library(root):
    assert (root / "rules/dialects/onnx/signatures.ops").read_text() == dialect_text()


@EVERY
def test_every_node_test_passes_through_with_its_meaning(cases, every, tmp_path):
    no_rules = regraft.RuleSet()
    for case in cases[::every]:
        result = rewritten(case.model, no_rules, tmp_path)
        onnx.checker.check_model(result)
        opsets = {entry.domain: entry.version for entry in case.model.opset_import}
        assert meaning(result.graph, opsets) == meaning(case.model.graph, opsets), case.name
        for part in ("input", "output"):
            assert getattr(result.graph, part) == getattr(case.model.graph, part), case.name
        assert (result.opset_import, result.functions) == (
            case.model.opset_import,
            case.model.functions,
        )


def with_constants(case, chosen):
    """The model, with initializers for the inputs that are chosen by position and array."""
    model, inputs = onnx.ModelProto.FromString(case.model.SerializeToString()), inputs_of(case)
    for position, (name, given) in enumerate(list(inputs.items())):
        if isinstance(given, numpy.ndarray) and given.dtype != object and chosen(position, given):
            model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    kept = [given for given in model.graph.input if given.name in inputs]
    del model.graph.input[:]
    model.graph.input.extend(kept)
    model.ir_version = max(model.ir_version, 4)
    return model, inputs


def with_symbols(model):
    """Gives the number of each symbol."""
    numbers = {}
    for given in model.graph.input:
        for size in given.type.tensor_type.shape.dim:
            numbers[name := f"s{len(numbers)}"] = size.dim_value
            size.dim_param = name
    return numbers


def add_shapes(model):
    """As more outputs, which the rules then fold as far as they know them."""
    if all(entry.domain for entry in model.opset_import):
        return
    for name in [each.name for each in model.graph.output if each.type.HasField("tensor_type")]:
        model.graph.node.add(op_type="Shape", input=[name], output=[f"shape of {name}"])
        model.graph.output.add(name=f"shape of {name}")


CHOICES = {
    "none": lambda position, array: False,
    "later": lambda position, array: position > 0,
    "later, with symbols": lambda position, array: position > 0,
    "all": lambda position, array: True,
}


@EVERY
@pytest.mark.parametrize("constants", CHOICES)
def test_simplifying_keeps_the_outputs(cases, every, constants, tmp_path):
    rules, compared = regraft.RuleSet("onnx_simplify"), 0
    for case in cases[::every]:
        model, inputs = with_constants(case, CHOICES[constants])
        if constants == "later, with symbols":
            with_symbols(model)
        add_shapes(model)
        if (expected := outputs_or_none(model, inputs)) is None:
            continue
        actual = outputs_or_none(rewritten(model, rules, tmp_path), inputs)
        assert actual is not None, case.name
        try:
            assert_same(actual, expected, 1e-5)
        except AssertionError as error:
            raise AssertionError(case.name) from error
        compared += 1
    assert compared > len(cases) / every / 2


def described(root):
    """The operators that have a type rule."""
    texts = [path.read_text() for path in (root / "rules/dialects/onnx").glob("*.ops")]
    statements = [part for text in texts for part in text.split("\ndescribe ") if " gives " in part]
    return {op for part in statements for op in re.findall(r"onnx\.\w+", part.split("gives")[0])}


@pytest.mark.parametrize("symbolic", [False, True])
def test_type_rules_give_the_types_of_the_outputs(cases, symbolic, root, tmp_path):
    rule = "rule infer: n for y in results(n) => retype y to inferred_type(y)"
    rules = regraft.RuleSet("my.rules", texts={"my.rules": rule})
    wanted, typed = described(root), collections.Counter()
    for case in cases:
        (node, *others) = case.model.graph.node
        if others or f"onnx.{node.op_type}" not in wanted:
            continue
        model, _ = with_constants(case, lambda i, array: array.size < 10 and (i or not array.ndim))
        numbers = with_symbols(model) if symbolic else {}
        onnx.save(model, tmp_path / "in.onnx")
        text = import_model(ModelFile(str(tmp_path / "in.onnx"))).text
        erased = re.sub(r"(?m)^(  %[^ ,]+(?:, %absent\w*)* = onnx\..*\) : )[^\]]*\]", r"\1?", text)
        text, _ = rewrite_text(engine_of(rules), case.name, erased)
        type_ = rules.parse(text).nodes()[-1].arguments[0][0].type
        expected = as_array(case.data_sets[0][1][0])
        if not isinstance(expected, numpy.ndarray):
            continue
        dtype = DTYPES[onnx.helper.np_dtype_to_tensor_dtype(expected.dtype)]
        if isinstance(type_, TensorType | UnrankedType):
            assert type_.dtype == dtype or dtype not in PLAIN, case.name
        if isinstance(type_, TensorType):
            sizes = [None if "?" in str(size) else evaluate(size, numbers) for size in type_.shape]
            pairs = zip(sizes, expected.shape, strict=True)
            assert all(size in (None, actual) for size, actual in pairs), case.name
            typed[f"onnx.{node.op_type}"] += 1
    assert wanted - typed.keys() == ({"onnx.ConstantOfShape", "onnx.PRelu"} if symbolic else set())


def test_elements_of_random_arithmetic_on_sizes(tmp_path):
    """Whatever is made of a Shape, the rules may fold it or take an equal value for it."""
    rules = regraft.RuleSet("onnx_simplify")
    for seed in range(60):
        model, inputs = size_arithmetic(numpy.random.default_rng(seed))
        result = rewritten(model, rules, tmp_path)
        for sizes in ((1, 3, 2), (4, 3, 0), (5, 3, 5)):
            given = dict.fromkeys(inputs, numpy.zeros(sizes, "f"))
            assert_same(outputs(result, given), outputs(model, given))


def size_arithmetic(dice):
    """Vectors of four integers, each made from earlier ones."""
    nodes, tensors = [], []

    def constant(elements):
        tensors.append(numpy_helper.from_array(numpy.array(elements, "int64"), f"c{len(tensors)}"))
        return tensors[-1].name

    def add(op, *operands, **attributes):
        nodes.append(onnx.helper.make_node(op, operands, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def number(least, most, count=None):
        return dice.integers(least, most + 1, count).tolist()

    def sliced(x):
        bounds = [[-9, -3, -1, 0, 1, 2, 9, 2**63 - 1, -(2**63) + 1][i] for i in number(0, 8, 2)]
        step = [1, 1, 2, -1, -2][number(0, 4)]
        bounds = [bounds[0], min(bounds[1], 9) if step < 0 else bounds[1]]
        return add("Slice", x, *(constant([n]) for n in (*bounds, 0, step)))

    def first_four(*parts):
        return add("Slice", add("Concat", *parts, axis=0), constant([0]), constant([4]))

    def turned(x):
        return add("Transpose", add("Reshape", x, constant([-1, 2])))

    makers = [
        lambda a, b: add(["Add", "Sub", "Mul"][number(0, 2)], a, b),
        lambda a, b: add("Div", a, constant(number(1, 3))),
        lambda a, b: add("Where", add(["Equal", "Less", "Greater"][number(0, 2)], a, b), b, a),
        lambda a, b: add("Gather", a, constant(number(-4, 3, 4))),
        lambda a, b: first_four(sliced(a), b),
        lambda a, b: first_four(add("Shape", sliced("x")), add("Shape", sliced(sliced("x"))), b),
        lambda a, b: add("Reshape", turned(a), constant([-1])),
        lambda a, b: first_four(add("Reshape", sliced(turned(a)), constant([-1])), b),
        lambda a, b: add("Expand", add("ReduceProd", a), constant([4])),
        lambda a, b: add("Cast", add("Cast", add("Mod", a, constant(7)), to=6), to=7),
    ]
    vectors = [first_four(add("Shape", "x"), constant([2])), constant(number(-2, 3, 4))]
    for _ in range(10):
        operands = (vectors[number(0, len(vectors) - 1)] for _ in range(2))
        vectors.append(makers[number(0, len(makers) - 1)](*operands))
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 3, "m"])
    results = [onnx.helper.make_empty_tensor_value_info(name) for name in vectors[2:]]
    graph = onnx.helper.make_graph(nodes, "sizes", [x], results, tensors)
    opsets = [onnx.helper.make_opsetid("", 18)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), ["x"]
