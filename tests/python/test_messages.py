"""Messages point at the mistake, as text and as JSON."""

import json

import pytest

NEG = "rule r: aten.neg(x)"
# «» mark what the caret must cover.
SLIPS = [
    ("rule r: aten.mm(x, aten.t(x) «=>» x", "'aten.mm(' is still open"),
    (f"{NEG}«)» => x", "no bracket is open"),
    ("rule r: aten.mm(x «aten.t»(x)) => x", "is a comma missing"),
    (f"{NEG} => «aten.neg(»x  # twice\n\nrule s: x => x", "'aten.neg(' is not closed"),
    (f"{NEG} where «rank(»x == 2 and true\n  => x", "'rank(' is not closed before '=>'"),
    (f"{NEG} let us = «[»u in uses(x) if true\n  order by 1 => x", "'[' is not closed"),
    (f"{NEG} where rank(x) ==«»\n  => x", "expected an expression, but '=>' follows"),
    (f"{NEG} => tag «x»\n\nstage step", "expected more after 'x'"),
    ("«use»\nuse zero3", "expected more after 'use'"),
    (f"{NEG} => aten.view(x, [1, 2«)»", "expected ',' or ']'"),
    (f"{NEG} => aten.view(x, (1«,» 2))", "square brackets"),
    (f"{NEG} => for u in uses(x) «{{» erase u\ndef f = 1", "'{' is not closed"),
    (f"{NEG} => for u in uses(x)«:» erase u", "braces"),
    (f"{NEG} where rank(x) «=» 2 => x", "write '=='"),
    (f"{NEG} => x where rank(x) «=» 2", "write '=='"),
    (f"{NEG} where rank(x) «=>» 2 => x", "write '>='"),
    (f"{NEG} where rank(x) «<>» 2 => x", "write '!='"),
    (f"{NEG} «->» x", "expected '=>', found '->'"),
    (f"{NEG} where rank(x) == 2 «->» x", "expected '=>', found '->'"),
    (f"{NEG} «→» x", "expected '=>', found '→'"),
    (f"{NEG}«»\nrule s: x => x", "expected '=>'"),
    (f"{NEG} «=>»\ndef f(x) = 1", "expected more after '=>'"),
    (f"{NEG} => x where true «and»\noption n: int = 1", "expected more after 'and'"),
    (f"{NEG} => x where true «&&» false", "write 'and'"),
    (f"{NEG} where true «||» false => x", "write 'or'"),
    (f"{NEG} where «!»true => x", "write 'not'"),
    (f"{NEG} where true«,» false => x", "'and'"),
    (f"{NEG} where true «AND» false => x", "did you mean 'and'?"),
    (f"{NEG} where rank(x) «not» in [1] => x", "write 'not a in b'"),
    (f"{NEG} where grad(x) is «not» none => x", "'a != b'"),
    (f"{NEG} where 1 < rank(x) «<» 3 => x", "do not chain"),
    (f"{NEG} where all(d > 1 «for» d in shape(x)) => x", "square brackets"),
    (f"{NEG} «wehre» true => x", "did you mean 'where'?"),
    (f"{NEG} «if» true => x", "follows 'where'"),
    (f"{NEG} => x if true«»\nrule s: x => x", "follows 'where'"),
    (f"{NEG} => «replce» x with x", "did you mean 'replace'?"),
    (f"{NEG} => erase x\n  «mvoe» x before x", "did you mean 'move'?"),
    (f"{NEG} => z «=» x", "'let z = …'"),
    (f"{NEG} => let z = x\n  «aten.neg»(z)", "either one expression, or edits"),
    (f"{NEG} => «return» x", "stands alone"),
    (f"{NEG} => x«;»", "leave it out"),
    (f"{NEG} => x «//» a comment", "a comment starts with #"),
    (f'{NEG} => error «"oops»\nrule s: x => error "a"', "no closing quote"),
    (f"{NEG} => error «'»oops'", "double quotes"),
    (f"{NEG} => aten.mul.Scalar(x, «.»5)", "as in 0.5"),
    (f"{NEG} => x\n«rlue» s: x => x", "did you mean 'rule'?"),
    ("rule r «onec»: x => x", "did you mean 'once'?"),
    ("rule «once» r: x => x", "name comes first"),
    ("rule r: «once» aten.neg(x) => x", "before the colon"),
    ("rule r«»\n  aten.neg(x) => x", "expected ':' after the rule's name"),
    ("rule my«-»rule: x => x", "letters, digits and _"),
    ("rule r: y «=» aten.neg(x) => x", "'y @ PATTERN'"),
    ("rule r: aten.add.Tensor(x, «...») => x", "'..'"),
    ("rule r: aten.add.Tensor(x, _, alpha«:» 1) => x", "name=value"),
    ("rule r: aten«::»mm(a, b) => a", "has dots"),
    ("rule r: «torch.ops.aten.mm.default»(a, b) => a", "write just aten.mm"),
    ("rule r: «torch.ops.aten.mul»(a, b) => a", "aten.mul.Scalar, aten.mul.Tensor"),
    ("rule r: «aten.mul.default»(a, b) => a", "aten.mul.Scalar, aten.mul.Tensor"),
    ("rule r: «aten.relu.Tensor»(a) => a", "write aten.relu"),
    ("rule r: «aten.sum.dim»(a, b) => a", "aten.sum.dim_IntList"),
    ("rule r: «F.silu»(a) => a", "did you mean aten.silu?"),
    ("rule r: «mm»(a, b) => a", "did you mean aten.mm"),
    ("rule r: aten.mm(a, b) => «a @ b»", "an operator's call"),
    ("rule r: aten.mm(a, b) => a «*» b", "arithmetic is for numbers"),
    (f"{NEG} where contiguous(x) «|» written(x) => x", "write 'or'"),
    (f"{NEG} where dtype(x) == «float32» => x", "did you mean 'f32'?"),
    (f"{NEG} where dtype(x) == «torch.bfloat16» => x", "did you mean 'bf16'?"),
    (f"{NEG} where grad(x) == «null» => x", "write none"),
    (f"{NEG} => error «“oops”»", "straight double quotes"),
    (f"{NEG} where rank(x) «^» 2 == 4 => x", "'**'"),
    (f"{NEG} where «pow»(rank(x), 2) == 4 => x", "'**'"),
    (f'{NEG} where sqrt(«"abc"») > 1 => x', "this is a string"),
    ("def f(xs, n) = xs[«n:2»]", "spaces around the colon"),
    ("def f(xs) = [a + b for a«,» b in xs]", "for [a, b] in"),
    ("def f(xs) = «zip»(xs)", "takes 2 or 3 arguments, not 1"),
    ("def f() = f32[«6 / 2», 2]", "'//' divides"),
    ("def f() = f32[«-1»]", "a whole number from 0"),
    ("rule r: aten.mul.Tensor(x, near(1, «share»=0.1)) => x", "by name"),
    ("def f(x)«:» return x", "def f(x) = EXPRESSION"),
    ("def f(x) «=>» x", "follows '='"),
    ("option n «=» 3", "option NAME: TYPE = DEFAULT"),
    ("«import» simplify", "'use'"),
    ("use lib«/»uses", "lib.NAME"),
    ("op my.f(x«:» Tensor) -> Tensor", "the kind comes first"),
    ("op my.f(Tensor x) -> Tensor «pure»", "traits follow 'is'"),
    ("op my.f(Tensor x) -> Tensor «gvies» type(x)", "did you mean 'gives'?"),
    ("op my.f(Tensor x) -> Tensor gives type(x) «where» true", "in the order"),
]


@pytest.mark.parametrize(("marked", "said"), SLIPS)
def test_a_slip_is_pointed_at(marked, said, command, tmp_path):
    (tmp_path / "my.rules").write_text(marked.replace("«", "").replace("»", "") + "\n")
    first = json.loads(command("check", "--json", "my.rules", status=1).stdout)["diagnostics"][0]
    line = marked.splitlines()[first["line"] - 1]
    assert (line.find("«") + 1, line.find("»")) == (first["column"], first["end_column"])
    assert said in f"{first['message']} {first['hint']}"


def test_check_gives_the_order_and_the_options_as_json(command, tmp_path):
    (tmp_path / "é.rules").write_text(
        'option limit: bytes = 1KiB option scale: float = inf option name: str = "\\"é"\n'
        "option on: bool = true\n"
        "rule a: aten.sin(x) => x rule b: aten.cos(x) => x\n"
        "stage forward rule c once: aten.mm(é, y) => é\n"
    )
    found = json.loads(command("check", "é.rules", "--json", "-Dworld=4", status=1).stdout)
    assert found["order"] == [
        {"stage": "forward", "set": "é", "once": True, "rules": ["c"]},
        {"stage": "step", "set": "é", "once": False, "rules": ["a", "b"]},
    ]
    options = {"limit": 1024, "scale": "inf", "name": '"é', "on": True, "world": 4}
    assert options.items() <= found["options"].items()
    assert found["diagnostics"] == [
        {
            "severity": "warning",
            "message": "'y' is never used",
            "hint": "write _ to match anything",
            "file": "é.rules",
            "line": 4,
            "column": 39,
            "end_column": 40,
        }
    ]
    assert json.loads(command("check", "--json", "simplify").stdout)["diagnostics"] == []


def test_check_gives_json_for_what_it_cannot_read(command):
    (missing,) = json.loads(command("check", "--json", "gone.graph", status=1).stdout)[
        "diagnostics"
    ]
    assert (missing["severity"], missing["file"], missing["line"]) == ("error", "gone.graph", None)
    done = command("check", "--json", "-", input="regraft 1\ngraph g {\n  return %x\n}", status=1)
    assert [(each["line"], each["column"]) for each in json.loads(done.stdout)["diagnostics"]] == [
        (3, 10)
    ]


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("rewirte", "did you mean 'rewrite'?"),
        ("verfy", "did you mean 'verify'?"),
        ("format", "did you mean 'fmt'?"),
        ("step.graph", "the commands are rewrite, check"),
    ],
)
def test_an_unknown_command_names_the_nearest(typed, hint, command):
    said = command(typed, "-r", "zero3", status=2).stderr
    assert said.startswith(f"regraft: error: unknown command '{typed}'\n  hint: {hint}")
