"""The command on ONNX models."""

import os
import subprocess
import sys

import numpy
import onnx
import pytest
from onnx import numpy_helper

import regraft
from onnx_models import assert_same, model, operators, outputs, rewritten
from regraft._onnx.files import ModelFile

X = {"x": numpy.linspace(-2, 2, 12, dtype="f").reshape(3, 4)}
PLAIN = "g (float[n, 4] x) => (float[n, 4] y) { a = Identity (x) y = Relu (a) }"
CONTROL = """g (float[n, 4] x, bool flag) => (float[n, 4] y, float[k, n, 4] steps)
<int64 count = {3}, bool go = {1}, float[4] w = {1, 2, 3, 4}, int64 first = {0}>
{
  outer = Exp (x)
  same = Identity (outer)
  last, steps = Loop (count, go, x) <body = step (int64 i, bool more, float[n, 4] state)
      => (bool on, float[n, 4] next, float[n, 4] seen) {
    on = Identity (more)
    scaled = Mul (state, w)
    next = If (flag) <
      then_branch = yes () => (float[n, 4] r) { t = Identity (same) r = Add (scaled, t) },
      else_branch = no () => (float[n, 4] r) {
        t = Constant <value = float {2}> ()
        r = Sub (scaled, t)
      }>
    seen = Identity (state)
  }>
  y = If (go) <
    then_branch = taken () => (float[n, 4] r) { t = Neg (last) r = Mul (t, w) },
    else_branch = left () => (float[n, 4] r) { r = Identity (outer) }>
}"""


@pytest.fixture(scope="module")
def simplify():
    return regraft.RuleSet("onnx_simplify")


def with_weight(text, size=400):
    given = model(text)
    weight = numpy.arange(4 * size, dtype="f").reshape(size, 4)
    given.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return given


def layer():
    return with_weight(
        "g (float[n, 4] x) => (float[n, 400] y) { t = Transpose (w) y = MatMul (x, t) }"
    )


def test_each_command_takes_a_model_and_none_needs_pytorch(command, tmp_path):
    onnx.save(model(PLAIN), tmp_path / "m.onnx")
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    job = ("m.onnx", "-r", "onnx_simplify")
    diff = command("rewrite", *job, "--diff", "-o", "out.onnx", env=env).stdout
    assert "-  %a = onnx.Identity(%x) : f32[n, 4] {id=0}" in diff
    assert operators(onnx.load(tmp_path / "out.onnx").graph) == ["Relu"]
    said = command("explain", *job, "--rule", "drop_second_relu", env=env).stdout
    assert "comes from input, not onnx.Relu" in said
    command("view", *job, "-o", "m.html", env=env)
    assert "drop_identity" in (tmp_path / "m.html").read_text()
    (tmp_path / "m.cases").write_text(
        "regraft 1\nrules: onnx_simplify\n=== it goes\nfires: drop_identity\n--- input m.onnx\n"
    )
    command("test", "--update", env=env)
    assert "1 passed" in command("test", env=env).stdout
    verdicts = command("verify", "onnx_simplify", "m.onnx", env=env).stdout
    assert "UNCHECKED" not in verdicts and "drop_identity        2 models" in verdicts


def test_verify_names_the_wrong_firing(command, tmp_path):
    onnx.save(model(PLAIN), tmp_path / "m.onnx")
    (tmp_path / "my.rules").write_text("use onnx_simplify\nrule slip: onnx.Relu(x) => onnx.Abs(x)")
    said = command("verify", "my.rules", "m.onnx", "--size", "n=50", status=1).stdout
    assert "my.rules:2: error: rule 'slip' is wrong, at %y in m.onnx" in said


@pytest.mark.parametrize("sets", [[], ["onnx_simplify"]])
def test_subgraphs_read_outer_values(sets, tmp_path):
    given = model(CONTROL)
    result = rewritten(given, regraft.RuleSet(sets), tmp_path)
    onnx.checker.check_model(result, full_check=True)
    for flag in (True, False):
        inputs = X | {"flag": numpy.array(flag)}
        assert_same(outputs(result, inputs), outputs(given, inputs))
    left = ["Exp", "Loop", "Identity", "Mul", "If", "Sub", "Add", "Identity", "Neg", "Mul"]
    assert sorted(operators(result.graph)) == sorted(left if sets else operators(given.graph))


def test_a_subgraph_learns_what_is_known_outside(simplify, tmp_path):
    given = with_weight("""g (float[n, 4] x, bool flag) => (float[n, 400] y)
    <int64 one = {1}, int64 four = {4}> {
      alias = Identity (w) doubled = Add (alias, alias)
      sizes = Shape (x) width = Gather (sizes, one)
      y = If (flag) <
        then_branch = yes () => (float[n, 400] a) {
          fits = Equal (width, four)
          a = If (fits) <
            then_branch = inner () => (float[n, 400] b) {
              t = Transpose (doubled) b = MatMul (x, t)
            },
            else_branch = never () => (float[n, 400] c) { c = Neg (x) }>
        },
        else_branch = no () => (float[n, 400] d) { u = Transpose (alias) d = MatMul (x, u) }>
    }""")
    result = rewritten(given, simplify, tmp_path)
    assert operators(result.graph) == ["If", "MatMul", "MatMul"]
    assert [list(tensor.dims) for tensor in result.graph.initializer] == [[4, 400]] * 2
    for flag in (True, False):
        inputs = X | {"flag": numpy.array(flag)}
        assert_same(outputs(result, inputs), outputs(given, inputs))


def test_what_the_graph_has_no_word_for_survives(simplify, tmp_path):
    given = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1, "my.domain" : 3],
     producer_name: "é", doc_string: "about", model_version: 7, metadata_props: ["key" : "value"]>
    g (float[n, 4] x, float[4] bias) => (float[n, 4] y, float[n, 4] x)
    <float[4] bias = {1, 2, 3, 4}, float spare = {5}> {
      a = Identity (x)
      b = com.microsoft.QuickGelu <alpha = 1.5> (a)
      c = my.domain.Twice <scale = float {2}> (b)
      y = Add (c, bias)
    }
    <domain: "my.domain", opset_import: ["" : 21]>
    Twice <scale> (v) => (r) {
      s = Constant <value: tensor = @scale> () i = Identity (v) r = Mul (i, s) }""")
    add = given.graph.node[-1]
    add.name, add.doc_string = 'odd "name"\n/with/é', "adds"
    add.metadata_props.add(key="source", value="model.py:3")
    result = rewritten(given, simplify, tmp_path)
    assert result.graph.node[-1] == add
    assert [node.attribute for node in result.graph.node] == [
        n.attribute for n in given.graph.node[1:]
    ]
    inputs = X | {"bias": numpy.ones(4, "f")}
    assert_same(outputs(result, inputs), outputs(given, inputs))
    for each in (given, result):
        each.graph.ClearField("node")
    assert result == given


@pytest.mark.parametrize(("opset", "ir_version"), [(9, 3), (11, 6), (13, 7), (18, 8)])
def test_one_rule_serves_all_opsets(opset, ir_version, simplify, tmp_path):
    def unsqueeze(x, axis):
        return f"Unsqueeze <axes = [{axis}]> ({x})" if opset < 13 else f"Unsqueeze ({x}, c{axis})"

    constants = "c0 = Constant <value = int64[1] {0}> () c2 = Constant <value = int64[1] {2}> ()"
    text = f"""g (float[n, 4] x) => (float[1, n, 1, 4] y) {{
      {constants} a = Softmax (x) b = {unsqueeze("a", 0)} y = {unsqueeze("b", 2)} }}"""
    given = model(text, opset, ir_version)
    result = rewritten(given, simplify, tmp_path)
    onnx.checker.check_model(result, full_check=True)
    assert operators(result.graph) == ["Softmax", "Unsqueeze"]
    assert_same(outputs(result, X), outputs(given, X))


def test_stale_and_repeated_names_of_sizes_are_not_trusted(simplify, tmp_path):
    given = model("""g (float[n] a, float[n] b) => (int64[3] y) <float[1] c> {
      c = Neg (a) sa = Shape (a) sb = Shape (b) sc = Shape (c)
      y = Concat <axis = 0> (sa, sb, sc) }""")
    inputs = {"a": numpy.zeros(2, "f"), "b": numpy.zeros(5, "f")}
    assert outputs(rewritten(given, simplify, tmp_path), inputs)[0].tolist() == [2, 5, 2]


@pytest.mark.parametrize(
    ("call", "constants"),
    [
        ('Resize (x, "", c)', "float[4] c = {1, 1, 0.7, 1.3}"),
        (
            "MaxPool <kernel_shape=[3, 3], strides=[11, 11], pads=[1, 1, 2, 2], ceil_mode=1> (x)",
            "",
        ),
        ('MaxPool <kernel_shape = [2, 2], dilations = [3, 3], auto_pad = "SAME_UPPER"> (x)', ""),
        ("Slice (x, c, far, c, c)", "int64[1] c = {-1}, int64[1] far = {9223372036854775807}"),
        ("Squeeze (x, c)", "int64[0] c = {}"),
    ],
)
def test_a_size_that_runtimes_compute_otherwise_is_not_folded(call, constants, simplify, tmp_path):
    body = f"a = {call} b = Relu (a) y = Shape (b)"
    given = model(f"g (float[1, 2, 10, 10] x) => (int64[k] y) <{constants}> {{ {body} }}", 17)
    inputs = {"x": numpy.zeros((1, 2, 10, 10), "f")}
    assert_same(outputs(rewritten(given, simplify, tmp_path), inputs), outputs(given, inputs))


TWO_ELEMENTS = """u = SequenceAt (q, i) v = SequenceAt (q, j) s = Shape (u) t = Shape (v)
    y = Sub (t, s)"""
DOUBLING = """q = SequenceConstruct (x)
    p = Loop (two, "", q) <body = b (int64 k, bool c, seq(float[n, 4]) v)
      => (bool d, seq(float[n, 4]) w) {
      d = Identity (c) e = SequenceAt (v, j) f = Concat <axis = 0> (e, e) w = SequenceInsert (v, f)
    }> u = SequenceAt (p, j) y = Shape (u)"""
NEVER = """s = Loop (i, "") <body = b (int64 k, bool c) => (bool d, float[a, b] e) {
      d = Identity (c) e = Neg (x)
    }> y = Shape (s)"""
SIZES = """int64 i = {0}, int64 j = {-1}, int64 two = {2}, int64[1] one = {1}, int64[1] zero = {0},
    int64[1] far = {9223372036854775807}, float a0 = {0.1}, float a1 = {1.1},
    float[1, 4] row = {1, 2, 3, 4}, float[0, 2] empty = {}"""


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (10, "s = Slice (x, zero, one, zero) r = Neg (s) y = Shape (r)"),
        (17, f"q = SplitToSequence (x, two) {TWO_ELEMENTS}"),
        (17, f"n = NonZero (x) m = Cast <to = 1> (n) q = SequenceConstruct (x, m) {TWO_ELEMENTS}"),
        (17, DOUBLING),
        (17, NEVER),
        (17, 'e = Einsum <equation = "ij,ij->ij"> (row, x) y = Shape (e)'),
        (17, 'e = Einsum <equation = "...j,...j->..."> (row, x) y = Shape (e)'),
        (17, "r = Range (a0, a1, a0) y = Shape (r)"),
        (17, "p = PRelu (row, x) y = Shape (p)"),
        (17, "w = Transpose (x) c = Concat <axis = 0> (empty, w) y = Shape (c)"),
        (17, "s = Shape (x) t = Add (s, far) g = Greater (t, zero) y = Cast <to = 7> (g)"),
    ],
)
def test_no_size_is_folded_that_onnx_infers_wrongly(opset, body, simplify, tmp_path):
    given = model(f"g (float[n, 4] x) => (int64[k] y) <{SIZES}> {{ {body} }}", opset)
    assert_same(outputs(rewritten(given, simplify, tmp_path), X), outputs(given, X))


@pytest.mark.parametrize(
    ("body", "is_trusted"),
    [
        ("c = Constant <value = float[2] {0.7, 0.7}> () y = Resize (x, , c)", False),
        ("y = Transpose (x)", True),
    ],
)
def test_a_function_is_trusted_as_its_body_is(body, is_trusted, simplify, tmp_path):
    given = model("g (float[10, 10] x) => (int64[2] s) { y = Relu (x) s = Shape (y) }")
    given.graph.node[0].op_type, given.graph.node[0].domain = "f", "own"
    given.opset_import.add(domain="own", version=1)
    text = f'<domain: "own", opset_import: ["" : 21]> f (x) => (y) {{ {body} }}'
    given.functions.append(onnx.parser.parse_function(text))
    result, inputs = rewritten(given, simplify, tmp_path), {"x": numpy.ones((10, 10), "f")}
    assert ("Shape" not in operators(result.graph)) == is_trusted
    assert_same(outputs(result, inputs), outputs(given, inputs))


def test_a_backward_slice_with_an_open_end_still_loads(simplify, tmp_path):
    given = model("""g (float[3, 4] x) => (float[a, b] y)
        <int64[1] last = {-1}, int64[1] far = {9223372036854775807}> {
        t = Transpose (x) s = Shape (t) n = Neg (s) m = Neg (n) r = ConstantOfShape (m)
        p = Sub (t, r) q = Reshape (p, m) b = Slice (q, last, far, last, last)
        y = MatMul (b, x) }""")
    assert_same(outputs(rewritten(given, simplify, tmp_path), X), outputs(given, X))


@pytest.mark.parametrize(("gamma", "folds"), [(2, True), (300, False)])
def test_no_weight_is_scaled_past_f16(gamma, folds, simplify, tmp_path):
    body = "a = Conv (x, w) b = BatchNormalization (a, gamma, zero, zero, one) y = Mul (b, w0)"
    given = model(f"g (float16[1, 1, 20] x) => (float16[1, 1, 1] y) {{ {body} }}")
    tensors = {"w": [[[300] + [1] * 19]], "gamma": [gamma], "zero": [0], "one": [1], "w0": 200}
    for name, numbers in tensors.items():
        given.graph.initializer.append(numpy_helper.from_array(numpy.array(numbers, "f2"), name))
    result, inputs = rewritten(given, simplify, tmp_path), {"x": numpy.full((1, 1, 20), 1e-3, "f2")}
    assert ("BatchNormalization" not in operators(result.graph)) == folds
    numpy.testing.assert_allclose(outputs(result, inputs), outputs(given, inputs), 1e-2)


def test_a_subgraph_keeps_its_notes_and_what_nothing_reads(simplify, tmp_path):
    given = model("""g (bool flag, float[n, 4] x) => (float[n, 4] y) { y = If (flag) <
        then_branch = yes () => (float[n, 4] a) <float spare = {7}> { a = Neg (x) },
        else_branch = no () => (float[n, 4] b) { b = Abs (x) }> }""")
    given.graph.node[0].attribute[0].doc_string = "taken mostly"
    (branch,) = (
        a for a in rewritten(given, simplify, tmp_path).graph.node[0].attribute if a.doc_string
    )
    assert (branch.name, branch.doc_string) == ("then_branch", "taken mostly")
    assert branch.g.initializer == given.graph.node[0].attribute[0].g.initializer


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_transposed_convolution_takes_up_a_norm_and_scales(groups, simplify, tmp_path):
    body = f"""a = ConvTranspose <group = {groups}> (x, w)
        b = BatchNormalization (a, gamma, beta, mean, var) c = Mul (b, scale) y = Mul (c, one)"""
    given = model(f"g (float[n, 4, 5] x) => (float[n, 12, 7] y) {{ {body} }}")
    shapes = {"w": (4, 12 // groups, 3), "scale": (12, 1), "one": ()}
    shapes |= dict.fromkeys(["gamma", "beta", "mean", "var"], 12)
    dice = numpy.random.default_rng(0)
    for name, shape in shapes.items():
        drawn = dice.uniform(0.5, 2, shape).astype("f")
        given.graph.initializer.append(onnx.numpy_helper.from_array(drawn, name))
    result = rewritten(given, simplify, tmp_path)
    assert [node.op_type for node in result.graph.node] == ["ConvTranspose"]
    inputs = {"x": dice.normal(size=(2, 4, 5)).astype("f")}
    assert_same(outputs(result, inputs), outputs(given, inputs), 1e-4)


@pytest.mark.parametrize(
    ("opset", "ir_version", "text"),
    [
        (
            8,
            3,
            "(float[3, 4] x) => (int64[2] s, float[3, 4] y)"
            "{ s = Shape (x) n = Neg (x) y = Expand (n, s) }",
        ),
        (
            13,
            7,
            "(float[3, 4] x) => (seq(float[3, 4]) a, seq(float[3, 4]) b)"
            "{ a = SequenceConstruct (x) b = SequenceConstruct (x) }",
        ),
        (
            13,
            7,
            "(float[3, 4] x) => (float y) <int64[0] e = {}>"
            "{ r = ReduceSum <keepdims = 0> (x, e) y = Unsqueeze (r, e) }",
        ),
    ],
)
def test_odd_but_valid_models_stay_valid(opset, ir_version, text, simplify, tmp_path):
    given = model(f"g {text}", opset, ir_version)
    result = rewritten(given, simplify, tmp_path)
    onnx.checker.check_model(result, full_check=True)
    assert_same(outputs(result, X), outputs(given, X))


def test_a_reshape_still_takes_an_empty_batch(simplify, tmp_path):
    given = model("""g (float[n, m, 4] x) => (float[n, k] y)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[1] four = {4}> {
      s = Shape (x) n = Gather (s, zero) m = Gather (s, one) k = Mul (m, four)
      t = Concat <axis = 0> (n, k) y = Reshape (x, t) }""")
    result = rewritten(given, simplify, tmp_path)
    assert outputs(result, {"x": numpy.zeros((0, 3, 4), "f")})[0].shape == (0, 12)


def test_nodes_out_of_order_are_sorted(simplify, tmp_path):
    given = model("g (float[n, 4] x) => (float[n, 4] y) { y = Relu (a) a = Neg (x) }")
    assert operators(rewritten(given, simplify, tmp_path).graph) == ["Neg", "Relu"]


def test_a_rule_makes_other_domains_nodes_and_only_what_the_opset_has(command, tmp_path):
    onnx.save(model(PLAIN, opset=11), tmp_path / "m.onnx")
    made = 'onnx.node("com.microsoft", "QuickGelu", [onnx.Mul(x, 2)], [["alpha", 0.0]]) : type(x)'
    (tmp_path / "my.rules").write_text(f"rule r changes opaque: onnx.Relu(x) => {made}")
    command("rewrite", "m.onnx", "-r", "my.rules", "-o", "out.onnx")
    assert_same(outputs(tmp_path / "out.onnx", X), [X["x"]])
    (tmp_path / "my.rules").write_text("rule r: onnx.Relu(x) => onnx.Gelu(x)")
    said = command("rewrite", "m.onnx", "-r", "my.rules", "-o", "new.onnx", status=1).stderr
    assert "onnx.Gelu, which opset 11 does not have" in said
    assert not (tmp_path / "new.onnx").exists()


def save_external(given, path, location="weights.bin"):
    path.parent.mkdir(exist_ok=True)
    onnx.save(given, path, save_as_external_data=True, location=location, size_threshold=0)


def test_external_data_goes_with_the_model(command, tmp_path):
    expected = outputs(layer(), X)
    save_external(layer(), tmp_path / "in/m.onnx")
    command("rewrite", "in/m.onnx", "-o", "copy.onnx")
    command("rewrite", "copy.onnx", "-r", "onnx_simplify", "-o", "copy.onnx")
    assert operators(onnx.load(tmp_path / "copy.onnx").graph) == ["MatMul"]
    assert (tmp_path / "copy.onnx").stat().st_size < 1000
    for path in ("in/m.onnx", "copy.onnx"):
        assert_same(outputs(tmp_path / path, X), expected)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy.onnx", "copy.onnx.data", "in"]

    save_external(layer(), tmp_path / "in/n.onnx", "out.onnx.data")
    said = command("rewrite", "in/n.onnx", "-o", "in/out.onnx", status=1).stderr
    assert "would overwrite out.onnx.data" in said


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "../secret"}, "outside the model's folder"),
        ({"location": "{root}/secret"}, "outside the model's folder"),
        ({"location": "link"}, "outside the model's folder"),
        ({"location": "pipe"}, "no regular file"),
        ({"location": "absent"}, "No such file"),
        ({"location": "weights.bin", "length": "99999"}, "but that has 6400"),
        ({"location": "weights.bin", "offset": "-1"}, "but that has 6400"),
    ],
)
def test_external_data_is_read_from_the_models_folder_alone(entries, cause, tmp_path):

    path = tmp_path / "in/m.onnx"
    save_external(layer(), path)
    (tmp_path / "secret").write_bytes(bytes(6400))
    (tmp_path / "in/link").symlink_to("../secret")
    os.mkfifo(tmp_path / "in/pipe")
    given = onnx.load(path, load_external_data=False)
    data = given.graph.initializer[0].external_data
    del data[:]
    for key, value in entries.items():
        data.add(key=key, value=value.format(root=tmp_path))
    path.write_bytes(given.SerializeToString())
    with pytest.raises(regraft.Error, match=cause):
        ModelFile(str(path))


def test_a_file_that_is_cut_anywhere_is_refused(simplify, tmp_path):

    given = model(PLAIN)
    del given.opset_import[1:]
    content = given.SerializeToString()
    for length in range(len(content)):
        (tmp_path / "m.onnx").write_bytes(content[:length])
        with pytest.raises(regraft.Error, match="cut short"):
            ModelFile(str(tmp_path / "m.onnx"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "at most 2147483647"),
        ("y = Relu (nowhere)", "reads 'nowhere', which nothing defines"),
        ("y = Relu (x) y = Neg (x)", "'y' is defined twice"),
        ("a = Neg (y) y = Relu (a)", "depends on itself"),
    ],
)
def test_a_bad_model_leaves_the_output_as_it_was(text, cause, command, tmp_path):
    onnx.save(model(f"g (float[4] x) => (float[4] y) {{ {text or ''} }}"), tmp_path / "m.onnx")
    if text is None:
        os.truncate(tmp_path / "m.onnx", 2**31)
    (tmp_path / "out.onnx").write_text("precious")
    said = command("rewrite", "m.onnx", "-o", "out.onnx", status=1).stderr
    assert said.startswith("m.onnx: error: ") and cause in said
    assert (tmp_path / "out.onnx").read_text() == "precious"


def test_a_missing_python_or_package_is_named(command, root, tmp_path):
    onnx.save(model(PLAIN), tmp_path / "m.onnx")
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['onnx'] = None")
    paths = f"{tmp_path}:{os.environ['PYTHONPATH']}"
    for variables, cause in [
        ({"REGRAFT_PYTHON": "./absent"}, "./absent did not start"),
        ({"REGRAFT_PYTHON": sys.executable, "PYTHONPATH": ""}, "has no regraft"),
        ({"PYTHONPATH": paths}, "there is no onnx"),
    ]:
        assert cause in command("rewrite", "m.onnx", status=1, env=os.environ | variables).stderr
    graph = root / "docs/examples/linear.graph"
    assert "has no weights" in command("rewrite", graph, "-o", "out.onnx", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "densenet121", "inception_v2", "shufflenet"])
def test_the_librarys_own_networks_get_no_larger_than_onnxslim_leaves_them(name, command, tmp_path):
    given = f"{onnx.__path__[0]}/backend/test/data/light/light_{name}.onnx"
    command("rewrite", given, "-r", "onnx_simplify", "-o", "ours.onnx")
    subprocess.run([sys.executable, "-m", "onnxslim", given, tmp_path / "theirs.onnx"], check=True)
    ours, theirs = (onnx.load(tmp_path / f"{side}.onnx") for side in ("ours", "theirs"))
    assert len(operators(ours.graph)) <= len(operators(theirs.graph))
    (image,) = {i.name for i in ours.graph.input} - {t.name for t in ours.graph.initializer}
    inputs = {image: numpy.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype("f")}
    assert_same(outputs(ours, inputs), outputs(given, inputs), 1e-4)
