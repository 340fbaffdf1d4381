"""The examples under docs/examples run and say what the manual says."""

import re
import subprocess
import sys

import huggingface_hub
import pytest

from conftest import ROOT
from test_finetune import TORCHRUN
from test_trainers import save_models


def output_of(*words, cwd=None):
    done = subprocess.run(
        [sys.executable, *map(str, words)], cwd=cwd, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_demo(root):
    printed = output_of(root / "docs/examples/demo.py")  # it compares the losses itself
    assert re.search(r"^\+ .*comm\.all_gather", printed, re.MULTILINE)
    whole, *held = (
        int(n.replace(",", ""))
        for n in re.findall(r"^(?:one process|rank \d) +([\d,]+)$", printed, re.M)
    )
    assert held == [pytest.approx(whole / 2, rel=0.01)] * 2


@pytest.mark.slow
def test_finetuning_on_two_ranks_matches_one_process(root):
    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"the pretrained model cannot be downloaded: {error}")
    script = root / "docs/examples/finetune_gpt2.py"
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    sharded, alone = (
        [float(loss) for loss in re.findall(r"loss (\S+)", output_of(*launcher, script))]
        for launcher in (torchrun, ())
    )
    assert len(sharded) == 5
    assert sharded == pytest.approx(alone, abs=1e-4)


def blocks(language):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [
        pytest.param(text, id=page.stem)
        for page in pages
        for text in pattern.findall(page.read_text())
    ]


@pytest.mark.parametrize("text", blocks("rules"))
def test_the_manuals_rules_load(text, command, tmp_path):
    (tmp_path / "example.rules").write_text(text)
    command("check", "example.rules", *re.findall(r"^requires (\w+)", text, re.MULTILINE))


@pytest.mark.parametrize("text", blocks("graph"))
def test_the_manuals_graphs_are_canonical(text, command):
    assert command("rewrite", "-", input=text).stdout == text


@pytest.mark.parametrize("text", blocks("python run"))
def test_the_manuals_programs_run(text):
    exec(text, {})


@pytest.mark.slow
@pytest.mark.parametrize("text", blocks("python recipe"))
def test_the_manuals_recipes_train(text, tmp_path):
    """On a small model in the place of the pretrained one."""
    save_models(tmp_path)
    text = re.sub(r'"(distilbert|HuggingFaceTB)/.*?"', '"llama"', text)
    (tmp_path / "recipe.py").write_text(text)
    words = [*TORCHRUN, sys.executable, "recipe.py"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    saved = {file.suffix for file in (tmp_path / "tuned").rglob("*")}
    assert saved & {".safetensors", ".distcp"}


def test_the_manuals_links_lead_somewhere(root):
    broken = []
    for page in [root / "README.md", *(root / "docs").glob("*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*\]\([^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
            target = page.parent / path if path else page
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_manuals_cases_pass(command, root, tmp_path):
    (text,) = re.findall(r"```cases\n(.*?)```", (root / "docs/testing.md").read_text(), re.DOTALL)
    (tmp_path / "manual.cases").write_text(text)
    assert command("test").stdout == "2 passed\n"


def test_the_tutorial_prints_what_it_shows(root, tmp_path):
    """A block that follows a file's name is saved as that file, and each console block is run."""
    page = (root / "docs/tutorial.md").read_text()
    commands = 0
    for name, language, text in re.findall(r"(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)```", page, re.DOTALL):
        if language != "console":
            (tmp_path / name).write_text(text)
            continue
        line, _, shown = text.partition("\n")
        done = subprocess.run(line.split()[1:], cwd=tmp_path, capture_output=True, text=True)
        printed = done.stderr + done.stdout
        if " verify " in line:  # whose numbers depend on the CPU's kernels
            printed, shown = (each.split()[:2] for each in (printed, shown))
        assert printed == shown
        commands += 1
    assert commands >= 7
    assert output_of("race.py", cwd=tmp_path).startswith("1 activation fused\n")


def test_the_manual_shows_a_real_plan(command, root):
    page = (root / "docs/planning.md").read_text()
    line, shown = re.search(r"```console\n\$ regraft (.*?)\n(.*?)```", page, re.DOTALL).groups()
    assert command(*line.split(), cwd=root).stdout == shown


def test_the_manual_shows_the_nodes_that_zero3_makes(command, root):
    shown = re.search(
        r"```\n(%w = .*?)```", (root / "docs/standard-sets.md").read_text(), re.DOTALL
    )[1]
    made = command("rewrite", root / "docs/examples/linear.graph", "-rzero3", "-Dworld=3").stdout
    assert [line for line in shown.splitlines() if f"  {line}\n" not in made] == []


def test_the_manual_lists_every_function(root):
    sources = "".join(file.read_text() for file in root.glob("engine/*/builtins_*.cpp"))
    dialects = "".join(file.read_text() for file in (root / "rules/dialects").glob("*.ops"))
    names = re.findall(r'\{"([a-z_]{3,})",\s+\{', sources) + re.findall(
        r"^def ([a-z]\w*)", dialects, re.M
    )
    manual = (root / "docs/rules.md").read_text()
    assert len(names) > 50
    assert [name for name in names if not re.search(f"`{name}[(`]", manual)] == []
