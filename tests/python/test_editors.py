"""What docs/editors ships."""

import json
import os
import re
import shutil
import subprocess

import pytest

from conftest import ROOT

EXTENSION = ROOT / "docs/editors/vscode"
GRAMMAR = json.loads((EXTENSION / "regraft.tmLanguage.json").read_text())

IN_NEOVIM = """
vim.cmd.edit("my.rules")
local function await(probe)
  local found
  vim.wait(30000, function() found = probe() return found ~= nil end)
  return found
end
local function lens()
  local shown = vim.lsp.codelens.get({ bufnr = 0 })[1]
  return shown and shown.lens.command.title
end
local seen = { lens = await(lens) }
local token = await(function() return (vim.lsp.semantic_tokens.get_at_pos(0, 0, 0) or {})[1] end)
seen.colour = token.type
vim.lsp.buf.format()
seen.formatted = vim.api.nvim_get_current_line()
vim.api.nvim_buf_set_lines(0, 1, 1, true, { 'rule é: x where name(x) == "😀" => größe' })
local problem = await(function() return vim.diagnostic.get(0)[1] end)
seen.problem = vim.fn.getline(2):sub(problem.col + 1, problem.end_col)
io.write(vim.json.encode(seen))
vim.cmd("quit!")
"""


def spelt_keywords():
    names = "rule_grammar.cpp", "expression_grammar.hpp", "declaration_grammar.hpp"
    sources = "".join((ROOT / "engine/syntax" / name).read_text() for name in names)
    return set(re.findall(r'(?:keyword|verb)\("([a-z]+)"', sources))


def test_the_textmate_grammar_and_the_server_know_every_keyword():
    assert len(spelt_keywords()) > 40
    matches = " ".join(each.get("match", "") for each in GRAMMAR["patterns"])
    assert spelt_keywords() <= set(re.findall(r"[a-z]+", re.sub(r"\\.", " ", matches)))
    listed = re.findall(r'"([a-z]+)"', (ROOT / "engine/syntax/keywords.hpp").read_text())
    assert spelt_keywords() - set(listed) == {"bytes", "constant"}  # which are functions too


@pytest.mark.skipif(not shutil.which("node"), reason="node is not on the path")
def test_the_extension_starts_the_server_with_settings_that_it_takes():
    script = ROOT / "tests/python/vscode_stand_in.js"
    seen = json.loads(subprocess.check_output(["node", script, EXTENSION], timeout=60))
    assert [reply.get("id") for reply in seen["replies"]] == [1, 2]
    assert seen["replies"][0]["result"]["serverInfo"]["name"] == "regraft"
    assert seen["stopped"]
    offered = json.loads((EXTENSION / "package.json").read_text())["contributes"]
    (language,), (grammar,) = offered["languages"], offered["grammars"]
    assert {each["language"] for each in seen["options"]["documentSelector"]} == {language["id"]}
    assert (
        json.loads((EXTENSION / grammar["path"]).read_text())["scopeName"] == grammar["scopeName"]
    )
    assert json.loads((EXTENSION / language["configuration"]).read_text())["comments"]


def test_the_manual_shows_the_lines_for_neovim():
    assert (ROOT / "docs/editors/neovim.lua").read_text() in (ROOT / "docs/editors.md").read_text()


@pytest.mark.skipif(not shutil.which("nvim"), reason="nvim is not on the path")
def test_the_lines_for_neovim_work_in_it(tmp_path):
    shutil.copy(ROOT / "docs/examples/linear.graph", tmp_path / "step.graph")
    (tmp_path / "my.rules").write_text("rule  seen once: p @ param(_)=>tag p seen\n")
    (tmp_path / "probe.lua").write_text(IN_NEOVIM)
    words = ["nvim", "--headless", "-n", "-u", ROOT / "docs/editors/neovim.lua"]
    homes = {f"XDG_{kind}_HOME": str(tmp_path) for kind in ("CONFIG", "DATA", "STATE", "CACHE")}
    words += ["-c", "luafile probe.lua", "-c", "cquit!"]
    seen = subprocess.check_output(words, cwd=tmp_path, env=os.environ | homes, timeout=120)
    assert json.loads(seen) == {
        "lens": "fires 1 time on step.graph",
        "colour": "keyword",
        "formatted": "rule seen once: p @ param(_) => tag p seen",
        "problem": "größe",
    }
