"""`regraft lsp`, through a real client."""

import asyncio
import json
import os
import random
import re
import shutil

import pytest
import pytest_asyncio
from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.uris import to_fs_path

from conftest import ROOT
from editing import Buffer, covered, editing, offset

pytestmark = pytest.mark.asyncio

GRAPH = """regraft 1
op mylib.kernel(Tensor x) -> Tensor is pure
graph step {
  %x = input : f32[s0, 4]
  %s = aten.sigmoid(%x) : f32[s0, 4]
  %y = aten.mul.Tensor(%x, %s) : f32[s0, 4]
  %t = aten.sigmoid(%y) : f32[s0, 4]
  %z = aten.mul.Tensor(%y, %t) : f32[s0, 4]
  %k = mylib.kernel(%z) : f32[s0, 4]
  %n = aten.neg(%k) : f32[s0, 4]
  return %n
}
"""
FUSE = "rule fuse: aten.mul.Tensor(x, aten.sigmoid(x)) => aten.silu(x)\n"
# What a file may hold around the cursor: each of these statements is broken in another way.
RUBBLE = 'rule a: aten.neg(x => x\ndef b(x) = [x for\nrule c: x => error "é\n'
LIBRARY = """use lib.uses
use zero3
# How wide a row may be.
option width: int = 8
fields rows, columns
def tiny = 2
def _hidden(x) = x
# Whether it is narrow.
def narrow(x, slack=0) = shape(x)[1] < width + slack
pattern negated(x) = aten.neg(x)
op my.kernel(Tensor x, *, float eps=0.5) -> Tensor is pure gives type(x)
"""


@pytest_asyncio.fixture
async def editor(tmp_path):
    (tmp_path / "library.rules").write_text(LIBRARY)
    async with editing(tmp_path) as session:
        yield session


@pytest.fixture
def graph(tmp_path):
    (tmp_path / "step.graph").write_text(GRAPH)
    return tmp_path / "step.graph"


def surroundings(line):
    """The line in a file that is otherwise sound, and in one that is broken all around it."""
    for rubble in ("", RUBBLE):
        yield f'use "library.rules"\n{rubble}{line}\n{rubble}'


async def test_diagnostics_follow_the_typing(editor):
    buffer = editor.open("rule r: aten.sigmod(x) => x")
    hint = "unknown operator 'aten.sigmod'\nhint: did you mean 'aten.sigmoid'?"
    assert await buffer.problems() == [("aten.sigmod", hint)]
    (unused,) = await buffer.write("rule r: aten.mm(x, y) => x").diagnostics()
    assert (covered(buffer.text, unused.range), unused.severity) == ("y", 2)
    assert await buffer.write(FUSE).problems() == []
    assert await buffer.write("rule r: x => y").problems() != []
    buffer.close()
    assert await buffer.problems() == []


async def test_each_broken_statement_gets_its_error(editor):
    found = await editor.open(FUSE + RUBBLE + FUSE).diagnostics()
    assert [each.range.start.line for each in found] == [1, 2, 3]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
async def test_positions_count_in_utf16(editor, end, mark):
    text = mark + (
        'rule é: aten.neg(größe) where name(größe) != "😀é😀" => grö‸ße # 😀\n'
        'rule s: aten.neg(x)  where name(x) == "😀" => 𝑦é\n'
    ).replace("\n", end)
    buffer = editor.open(text, "règles 😀 #1%20.rules")
    assert [place for place, _ in await buffer.problems()] == ["𝑦é"]
    bound = await buffer.definition()
    assert (bound.uri, offset(buffer.text, bound.range.start)) == (buffer.uri, text.index("größe"))
    assert covered(buffer.text, bound.range) == "größe"
    tidy = buffer.text.replace("  where", " where").replace(" #", "  #")
    assert await buffer.formatted() == (tidy.replace("\r", "\r\n") if end == "\r" else tidy)
    buffer.write(mark + 'rule r: x where name(x) == "😀" => aten.sil‸')
    assert (
        covered(buffer.text, (await buffer.completions())["aten.silu"].text_edit.range)
        == "aten.sil"
    )


async def test_a_used_file_counts_as_its_buffer_has_it(editor, tmp_path):
    (tmp_path / "dépôt").mkdir()
    (tmp_path / "link").symlink_to("dépôt")
    saved = tmp_path / "dépôt/a b.rules"
    saved.write_bytes("\ufeffdef vieux(x) = true\r\n".encode())
    user = editor.open('use "link/a b.rules"\nrule r: aten.neg(x) where ne‸w(x) => x')
    assert [place for place, _ in await user.problems()] == ["new"]
    used = editor.open("def new(x) = true", "dépôt/a b.rules")
    assert await user.problems() == []
    assert (await user.definition()).uri == used.uri
    used.write("\ndef new(x) = y")
    first = (await user.diagnostics())[0]
    assert covered(user.text, first.range) == '"link/a b.rules"'
    assert first.message.startswith("in a b.rules:2: 'y' is not bound")
    assert covered(used.text, first.related_information[0].location.range) == "y"
    used.close()
    assert [place for place, _ in await user.problems()] == ["new"]
    found = await user.write('use "link/a b.rules"\ndef f(x) = vie‸ux(x)').definition()
    assert (found.uri, found.range.start) == (saved.as_uri(), types.Position(0, 4))


async def test_a_file_that_changes_on_disk_is_read_again(editor, tmp_path):
    buffer = editor.open('use "library.rules"\ndef f(x) = narrow(x)')
    assert await buffer.problems() == []
    (tmp_path / "library.rules").write_text("def wide(x) = true")
    editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([]))
    assert [place for place, _ in await buffer.problems()] == ["narrow"]


async def test_files_that_use_each_other_and_buffers_with_no_file(editor):
    editor.open('use "my.rules"\ndef other = 1', "other.rules")
    buffer = editor.open('use "other.rules"\ndef f(x) = ot‸')
    assert "cycle" in (await buffer.problems())[0][1]
    assert "other" in await buffer.completions()
    unsaved = Buffer(editor.client, "untitled:Untitled-1", "rule r: aten.neg(x) => y")
    assert [place for place, _ in await unsaved.problems()] == ["y"]


async def test_dialect_and_graph_files_are_checked(editor):
    dialect = editor.open("op my.f(Tensr x) -> Tensor", "my.ops")
    assert [place for place, _ in await dialect.problems()] == ["Tensr"]
    assert [place for place, _ in await dialect.write(FUSE).problems()] == ["rule"]
    buffer = editor.open(GRAPH.replace("aten.neg", "aten.n‸eg"), "step.graph")
    assert await buffer.problems() == []
    assert "op aten.neg(Tensor self)" in await buffer.hover()
    assert await buffer.formatted() == GRAPH
    assert [place for place, _ in await buffer.write(GRAPH.replace("n %n", "n %m")).problems()] == [
        "%m"
    ]


async def test_each_check_gives_what_the_command_does(editor, command, tmp_path):
    """The server loads the standard dialects once, and no check may leave a trace in them."""
    buffer = editor.open("")
    for text in [
        "describe aten.erfinv is view",
        "describe aten.mm gives type(self)",
        "op aten.mm(Tensor self, Tensor mat2) -> Tensor gives type(self)",
        "describe aten.digamma_ costs 1",
        "describe aten.digamma_ costs 2",
        "op my.f(Tensor x) -> Tensor gives type(x) tag mine: bool type box def f = 1",
        'def g(x) = tagged(x, "mine") def h = [box] def i = f rule r: my.f(x) => x',
        'def g(x) = tagged(x, "mine")',
        "phases a, b tag frozen: str",
        "def size = group_size(1)",
    ]:
        (tmp_path / "saved.rules").write_text(text)
        said = json.loads(command("check", "--json", "saved.rules", status=None).stdout)
        shown = await buffer.write(text).diagnostics()
        assert len(shown) == len(said["diagnostics"]), text
        for ours, theirs in zip(shown, said["diagnostics"], strict=True):
            assert theirs["message"] in ours.message
    editor.configure({"options": {"world": 0}})
    assert (await buffer.problems())[0][1].startswith("in comm.ops:")


async def test_no_standard_file_has_an_error(editor):
    for file in sorted([*ROOT.glob("rules/**/*.rules"), *ROOT.glob("rules/**/*.ops")]):
        buffer = editor.open(file.read_text() + "# edited\n", file)
        assert (file.name, await buffer.problems()) == (file.name, [])
        buffer.close()


async def test_a_copy_of_the_standard_folder_is_checked_with_its_own_dialects(editor, tmp_path):
    core = shutil.copytree(ROOT / "rules", tmp_path / "rules") / "dialects/core.ops"
    dialect = editor.open(core.read_text() + "def fresh(x) = true\n", core)
    assert await dialect.problems() == []
    assert await editor.open("def f(x) = fresh(x)", "rules/new.rules").problems() == []
    assert await editor.open("def f(x) = fresh(x)").problems() != []
    dialect.write(core.read_text() + "def fresh(x) = stale\n")
    assert [place for place, _ in await dialect.problems()] == ["stale"]


COMPLETIONS = [
    ("rule r: aten.‸", {"aten.mm", "aten.add.Tensor"}, {"comm.wait", "rule"}),
    ("rule r: aten.add.‸(x, y) => x", {"aten.add.Tensor", "aten.add.Scalar"}, {"aten.mm"}),
    ("rule r: aten._foreach_sq‸", {"aten._foreach_sqrt"}, set()),
    ("rule r: sigm‸", {"aten.sigmoid"}, set()),
    ("rule r: my.‸", {"my.kernel"}, set()),
    ("rule r: ‸", {"negated", "aten", "param"}, set()),
    ("rule r: aten.add.Tensor(x, y, ‸", {"alpha=", "x"}, {"self=", "other="}),
    ("rule r: aten._to_copy(x, dtype=bf16, ‸) => x", {"device="}, {"dtype="}),
    ("rule r: aten._to_copy(x, dtype=‸) => x", {"bf16", "f32"}, {"device="}),
    ("rule r: aten.neg(größe) where ‸", {"größe", "shape", "narrow", "tagged"}, {"_hidden"}),
    ("rule r: x where ‸", {"width", "tiny", "world", "min_shard_bytes"}, {"backward_uses"}),
    ("rule r: x where shape(x).‸", {"rows", "columns"}, {"shape"}),
    ('rule r: x where tagged(x, "fro‸") => x', {"frozen"}, {"shape"}),
    ("rule r: x => re‸", {"replace", "redirect", "retype"}, set()),
    ("rule r ‸: x => x", {"once", "approximate"}, {"shape"}),
    ("pat‸", {"pattern"}, set()),
    ("use ‸", {"simplify", "zero3", "lib.uses"}, {"shape"}),
    ("use lib.‸", {"lib.uses"}, {"zero3"}),
    ('use "li‸', {"library.rules"}, {"zero3"}),
    ("after ‸", {"zero3"}, {"lib.uses"}),
    ("stage ‸", {"forward", "step"}, {"sharding"}),
    ("stage step, ‸", {"sharding", "default"}, {"forward"}),
    ("op my.f(‸", {"Tensor", "Dim"}, {"shape"}),
    ("op my.f(Tensor x) -> Tensor is pure, ‸", {"view", "effect"}, {"shape"}),
    ("describe aten.mm costs ‸", {"self", "mat2", "bytes"}, set()),
]


async def test_completion_knows_its_place(editor):
    buffer = editor.open("")
    for line, offered, withheld in COMPLETIONS:
        for text in surroundings(line):
            labels = set(await buffer.write(text).completions())
            assert (offered - labels, withheld & labels) == (set(), set()), text
    assert await buffer.write("rule r: x => x  # aten.‸").completions() == {}
    item = (await buffer.write("rule r: aten.m‸").completions())["aten.mm"]
    assert item.detail.startswith("(Tensor self, Tensor mat2) -> Tensor")


async def test_every_built_in_function_has_help_from_the_manual(editor):
    offered = await editor.open("def f() = ‸").completions()
    functions = [
        each for each in offered.values() if each.kind == types.CompletionItemKind.Function
    ]
    sources = "".join(file.read_text() for file in ROOT.glob("engine/*/builtins_*.cpp"))
    assert set(re.findall(r'\{"([a-z_]{4,})",\s+\{', sources)) <= {each.label for each in functions}
    assert [each.label for each in functions if not each.documentation] == []


HOVERS = [
    ("rule r: aten.ad‸d.Tensor(x, y) => x", "*, Scalar alpha=1) -> Tensor is pure, commutative"),
    ("rule r: aten.m‸m(x", "gives reshaped(self, [shape(self)[0], shape(mat2)[1]])"),
    ("rule r: aten.add.Tensor(x, y, al‸pha=2) => x", "Scalar alpha=1  # of aten.add.Tensor"),
    ("rule r: my.kern‸el(x) => x", "op my.kernel(Tensor x, *, float eps=0.5) -> Tensor is pure"),
    ("rule r: x where depends_‸on(x, x) => x", "Whether a chain of uses leads from `b` to `a`"),
    ("rule r: x where nar‸row(x) => x", "# Whether it is narrow.\ndef narrow(x, slack=0) ="),
    ("rule r: nega‸ted(x) => x", "pattern negated(x) = aten.neg(x)"),
    ("rule r: x where wid‸th > 1 => x", "# How wide a row may be.\noption width: int = 8"),
    ("rule r: x where dtype(x) == bf‸16 => x", "type bf16 bytes 2"),
    ('rule r: x where tagged(x, "fro‸zen") => x', "tag frozen: bool"),
    ("rule r on‸ce: x => x", "visits each existing node once"),
    ("rule r: x => era‸se x", "Removes a node that nothing else uses"),
    ("op my.f(Tensor x) -> Tensor is pu‸re", "so an unused call can go"),
    ("describe aten.mm costs bytes(ma‸t2)", "Tensor mat2"),
    ("us‸e zero3", "brings in a file's definitions"),
    ("bef‸ore zero3", "before SET"),
    ("def f(p) = gr‸ad(p)", "The use that is the gradient of `p`"),
    ("use zer‸o3", "# ZeRO-3."),
    ("rule ‸r: x => x", "choose a graph"),
]


async def test_hover_tells_what_a_name_means(editor):
    buffer = editor.open("")
    for line, shown in HOVERS:
        for text in surroundings(line):
            assert shown in (await buffer.write(text).hover() or ""), text
    for line in ("# aten.m‸m", "rule r: aten.no‸ne(x) => x", "rule r: x =‸> x"):
        assert await buffer.write(line).hover() is None


async def test_a_comment_cannot_leave_its_code_block(editor):
    shown = await editor.open("# ``` [a](b)\ndef f = 1\ndef g = ‸f").hover()
    assert shown == "``````regraft\n# ``` [a](b)\ndef f = 1\n``````"


async def test_an_editor_that_announces_nothing_gets_plain_text(tmp_path):
    async with editing(tmp_path, like=None) as editor:
        assert await editor.open("def f = 1\ndef g = ‸f").hover() == "def f = 1"


async def test_signature_help_follows_the_argument(editor):
    buffer = editor.open("")
    for line, argument in [
        ("rule r: aten.add.Tensor(aten.mm(a, b), ‸", "Tensor other"),
        ("rule r: aten._to_copy?(x, non_blocking=‸", "bool non_blocking=false"),
        ("rule r: x where narrow([1, 2], ‸", "slack=0"),
        ("rule r: x where sorted(uses(x), [1, ‸", "keys"),
    ]:
        for text in surroundings(line):
            found = await buffer.write(text).signatures()
            assert found.signatures[0].parameters[found.active_parameter].label == argument


async def test_definitions_in_other_files(editor):
    buffer = editor.open("")
    for line, file, start in [
        ("rule r: aten.m‸m(x, y) => x", "signatures.ops", "mm(Tensor self, Tensor mat2)"),
        ("rule r: comm.wa‸it(x) => x", "comm.ops", "wait("),
        ("rule r: my.kernel(x, ep‸s=1.0) => x", "library.rules", "eps=0.5"),
        ("rule r: x where nar‸row(x) => x", "library.rules", "narrow(x, slack"),
        ("rule r: x where tag‸ged(x, y) => x", "core.ops", "tagged(n, name) ="),
        ("rule r: neg‸ated(x) => x", "library.rules", "negated(x) ="),
        ("rule r: aten.view(x, [wi‸dth]) => x", "library.rules", "width: int"),
        ("rule r: x where shape(x).col‸umns > 1 => x", "library.rules", "columns\n"),
        ("use simpl‸ify", "simplify.rules", "#"),
        ("use lib.us‸es", "uses.rules", "#"),
        ('use "libr‸ary.rules"', "library.rules", "use lib.uses"),
    ]:
        for text in surroundings(line):
            found = await buffer.write(text).definition()
            target = editor.folder / to_fs_path(found.uri)
            there = target.read_text()[offset(target.read_text(), found.range.start) :]
            assert (target.name, re.sub(r"^\w+\.", "", there)[: len(start)]) == (file, start)


async def test_a_name_leads_to_its_own_binding(editor):
    """† marks that."""
    buffer = editor.open("")
    for text in [
        "rule q: aten.neg(x) => x\nrule r: aten.mul.Tensor(†x, x) => ‸x",
        "rule r: †y @ aten.neg(x) => replace ‸y with x",
        "rule r: x where [u for u in uses(x)] == [‸u for †u in users(x)] => x",
        "rule r: †n where [n for n in users(‸n)] == [] => n",
        "rule r: x where x is aten.neg(a) let †a = 1 where ‸a > 0 => x",
        "rule r: x => for †u in uses(x) { redirect ‸u to x }",
        "rule r: x => insert †z = aten.neg(x) after x\n  move ‸z after x",
        "def f(†world) = ‸world",
        "def f(xs) = fold(†total=0, [‸total + x for x in xs])",
        "pattern p(‸x) = aten.neg(†x)",
        "def f(x) = 1\ndef †f(x) = 2\ndef g(x) = ‸f(x)\ndef f(x) = 3",
        "rule r: x where ‸late(x) => x\ndef †late(x) = true",
        "op my.f(Tensor †x) -> Tensor gives type(‸x)",
        "rule r: aten.neg(†x) where rank(‸x ==",
    ]:
        found = await buffer.write(text.replace("†", "")).definition()
        assert offset(buffer.text, found.range.start) == text.replace("‸", "").index("†"), text


async def test_formatting_is_that_of_fmt_and_leaves_a_broken_file_alone(editor, command):
    text = "rule r :aten.neg( x )=>x   rule s: x=>erase x"
    buffer = editor.open(text)
    assert await buffer.formatted() == command("fmt", "-", input=text).stdout != text
    assert await buffer.write(text + "(").formatted() == text + "("
    asked = types.DocumentSymbolParams(buffer.write(RUBBLE + FUSE).name)
    symbols = await editor.client.text_document_document_symbol_async(asked)
    assert [each.name for each in symbols] == ["a", "b", "c", "fuse"]


async def test_tokens_have_colours(editor):
    text = '\ufeff# é\r\nrule r once: aten.neg(to) where "😀" != 2 => move to after to\r\nuse'
    buffer = editor.open(text)
    asked = types.SemanticTokensParams(buffer.name)
    numbers = (await editor.client.text_document_semantic_tokens_full_async(asked)).data
    line, column, found = 0, 0, []
    for down, right, length, kind, _ in zip(*[iter(numbers)] * 5, strict=True):
        line, column = line + down, right + (0 if down else column)
        span = types.Range(types.Position(line, column), types.Position(line, column + length))
        found.append(f"{covered(text, span)}:{editor.colours[kind][0]}")
    assert " ".join(found) == (
        '# é:c rule:k once:k aten.neg:f where:k "😀":s 2:n =>:k move:k after:k use:k'
    )


async def test_any_place_in_a_damaged_file_gets_an_answer(editor):
    chance = random.Random(0)
    sound = (ROOT / "rules/zero3.rules").read_text() + LIBRARY
    buffer = editor.open("")
    for _ in range(60):
        text = sound[chance.randrange(len(sound)) :][:600]
        for piece in [*chance.choices([*'()[]{}"#.,=<?\n\0é😀', "", "..", "a<b<c>"], k=6), "‸"]:
            at = chance.randrange(len(text) + 1)
            text = text[:at] + piece + text[at + chance.randrange(2) :]
        buffer.write(text)
        asked = buffer.hover, buffer.completions, buffer.definition, buffer.signatures
        await asyncio.gather(*(ask() for ask in asked), buffer.formatted())
    buffer.write(FUSE).cursor = types.Position(2**31 - 1, 2**31 - 1)
    assert "rule" in await buffer.completions()


async def test_lenses_tell_how_often_a_rule_fires_and_why_not(tmp_path, graph):
    text = FUSE + (
        "rule wi‸de: aten.neg(x) where shape(x)[1] > 8 => x\n"
        "rule other: aten.neg(aten.relu(x)) => x\n"
        "rule absent: aten.cos(x) => x\n"
        'rule far: n where op(n) == "aten.neg" and rank(n) == 3 => erase n\n'
        'rule half: aten.neg(near(0.5)) => error "half"\n'
        "then rule late: aten.mul.Tensor(x, aten.sigmoid(x)) => x\n"
        "rule narrows: aten.neg(x) => aten._to_copy(x, dtype=bf16)\n"
        "rule own: mylib.kernel(x) => x\n"
        "ensure ranks: aten.neg(x) => rank(x) == 2\n"
    )
    async with editing(tmp_path, settings={"graph": graph.name}) as editor:
        buffer = editor.open(text)
        assert await buffer.problems() == []
        lenses = await buffer.lenses()
        assert lenses.pop("fuse") == "fires 2 times on step.graph"
        assert lenses.pop("own") == "fires 1 time on step.graph"
        assert lenses.pop("ranks") == "holds on step.graph"
        why = {
            name: title.removeprefix("does not fire on step.graph: ")
            for name, title in lenses.items()
        }
        assert why["wide"] == "at %n, this condition is false: shape(x)[1] > 8"
        assert why["other"].endswith("comes from mylib.kernel, not aten.relu")
        assert why["half"].endswith("is %k, not near 0.5")
        assert why["far"] == "at %n, this condition is false: rank(n) == 3"
        assert why["absent"] == "no node is aten.cos"
        assert "but rule 'fuse'" in why["late"]
        assert "the engine refuses it" in why["narrows"]
        assert "shape(x)[1] is 4" in await buffer.hover()

        assert (await buffer.write(text.replace("> 8", "> 2")).lenses())["wide"].startswith(
            "fires 1"
        )
        assert (await buffer.write(FUSE + "rule r: (").lenses())["fuse"].startswith(
            "not run, as the rules"
        )
        failing = await buffer.write("ensure flat: aten.neg(x) => rank(x) == 1").lenses()
        assert failing["flat"].endswith("'flat' does not hold at %n")


async def test_lenses_follow_the_graph_on_disk(tmp_path, graph):
    async with editing(tmp_path, "--graph", graph) as editor:
        buffer = editor.open(FUSE)
        assert await buffer.lenses() == {"fuse": "fires 2 times on step.graph"}
        graph.write_text(GRAPH.replace("aten.sigmoid(%y)", "aten.relu(%y)"))
        assert await buffer.lenses() == {"fuse": "fires 1 time on step.graph"}
        graph.write_text(GRAPH[:100])
        assert "step.graph cannot be read" in (await buffer.lenses())["fuse"]
        graph.unlink()
        assert "No such file" in (await buffer.lenses())["fuse"]
        os.mkfifo(graph)
        assert "it is a pipe" in (await buffer.lenses())["fuse"]


async def test_each_way_to_choose_sets_and_options(tmp_path):
    linear = ROOT / "docs/examples/linear.graph"
    text = "rule ‸seen once: g @ comm.all_gather(_, world=4, ..) => tag g seen\n"
    chosen = {"sets": ["zero3"], "options": {"world": 4, "min_shard_bytes": "0", "wrold": True}}
    fired = {"seen": "fires 2 times on linear.graph"}
    flags = "--stdio", "--graph", linear, "-rzero3", "-Dworld=4", "-Dmin_shard_bytes=0"
    async with editing(tmp_path, *flags) as editor:
        buffer = editor.open(text)
        assert await buffer.lenses() == fired
        before = editor.refreshes
        editor.configure({"regraft": {"options": {"world": 2}}})
        assert "is 2, not 4" in (await buffer.lenses())["seen"]
        assert editor.refreshes > before
        editor.configure({"regraft": {"sets": "zero3"}})
        assert "is 2, not 4" in (await buffer.lenses())["seen"]
        assert "the setting 'sets' takes a list" in editor.client.messages[0].message
    async with editing(tmp_path, configuration=chosen | {"graph": str(linear)}) as editor:
        buffer = editor.open(text)
        await buffer.hover()  # by now the server has asked for the configuration
        assert await buffer.lenses() == fired
        assert "No loaded set has these options: wrold" in await buffer.hover()
        # A set that a chosen one brings in is not run a second time.
        sharding = editor.open((ROOT / "rules/zero3.rules").read_text(), ROOT / "rules/zero3.rules")
        assert (await sharding.lenses())["gather_again"] == "fires 1 time on linear.graph"
    async with editing(tmp_path, settings=chosen) as editor:
        assert await editor.open(text).lenses() == {}


async def test_lenses_on_an_onnx_model(tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 20]>
        g (float[N, 2] x) => (float[N, 2] z) { y = Identity(x) r = Relu(y) z = Neg(r) }"""
    )
    onnx.save(model, tmp_path / "model.onnx")
    text = "rule skip: onnx.Identity(x) => x\nrule pair: onnx.Neg(onnx.Neg(x)) => x"
    async with editing(tmp_path, settings={"graph": "model.onnx"}) as editor:
        lenses = await editor.open(text).lenses()
        assert lenses["skip"] == "fires 1 time on model.onnx"
        assert lenses["pair"].endswith("comes from onnx.Relu, not onnx.Neg")


async def test_a_rule_that_never_ends_is_named(tmp_path, graph):
    async with editing(tmp_path, "--graph", graph) as editor:
        lenses = await editor.open("rule spin: aten.neg(x) => aten.neg(aten.relu(x))").lenses()
        assert "rewriting does not end" in lenses["spin"]


async def test_a_long_rewrite_holds_up_nothing(tmp_path):
    """The slow rule would take minutes, so each answer here has overtaken it."""
    lines = [f"  %v{i + 1} = aten.neg(%v{i}) : f32[2]" for i in range(20_000)]
    graph = tmp_path / "long.graph"
    graph.write_text(
        "\n".join(["regraft 1\ngraph g {\n  %v0 = input : f32[2]", *lines, "  return %v20000\n}"])
    )
    slow = "rule ‸slow: aten.neg(x) where sum([i * rank(x) for i in range(10000)]) < 0 => x"
    async with editing(tmp_path, "--graph", graph) as editor:
        buffer = editor.open(slow)
        assert await buffer.problems() == []
        asked = types.CodeLensParams(buffer.name)
        waiting = asyncio.wrap_future(
            editor.client.protocol.send_request("textDocument/codeLens", asked, msg_id="slow")
        )
        assert "still being rewritten" in await buffer.hover()
        assert await editor.open("def f = g", "other.rules").problems() != []
        editor.client.cancel_request(types.CancelParams("slow"))
        with pytest.raises(JsonRpcException, match="cancelled"):
            await waiting
        quick = await buffer.write("rule each once: y @ aten.neg(_) => tag y seen").lenses()
        assert quick == {"each": "fires 20000 times on long.graph"}
        await buffer.write(slow).problems()  # and it is running when the editor shuts down
