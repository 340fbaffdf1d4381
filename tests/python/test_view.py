"""`regraft view`, in Graphviz and in headless Chromium."""

import json
import re
import subprocess
from xml.etree import ElementTree

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

MARKUP = '</script><img src=x onerror="window.hit=1"> <!-- &amp; \\N é'


class Page:
    def __init__(self, browser, file):
        self.browser = browser
        browser.get(file.as_uri())

    def find(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.browser.execute_script(script, selector)

    def search(self, text):
        self.find("#search")[0].send_keys(Keys.CONTROL, "a", Keys.NULL, text, Keys.ENTER)


@pytest.fixture
def view(command, browser, tmp_path):
    def open_page(*arguments):
        command("view", *arguments, "-o", "page.html")
        return Page(browser, tmp_path / "page.html")

    yield open_page
    assert browser.get_log("browser") == []


@pytest.fixture
def marked_up(tmp_path):
    text = json.dumps(MARKUP, ensure_ascii=False)
    file = tmp_path / "<i>&amp;.graph"
    file.write_text(
        f"regraft 1\ngraph g {{\n%w = param {text} : f32[4]\n"
        f"%y = aten.sin(%w) : f32[4] {{module={text}, source={text}}}\nreturn %y\n}}"
    )
    return file


def test_the_two_columns_are_the_graph_before_and_after(view, command, root):
    arguments = (root / "rules/samples/step.graph", "-rzero3", "-rsimplify", "-Dworld=2")
    page = view(*arguments)
    for side, given in (("first", arguments[:1]), ("last", arguments)):
        printed = command("rewrite", *given).stdout
        lines = [
            re.sub(r' \{module="\w+"\}', "", line) for line in re.findall(r"^  (.*)", printed, re.M)
        ]
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.lastChild.data)"
        assert page.browser.execute_script(script, f".cell:{side}-child:not(:empty)") == lines

    def colours(rule):
        cells = page.browser.find_elements(By.XPATH, f"//div[@data-mark][span='{rule}']")
        return {cell.value_of_css_property("background-color") for cell in cells}

    assert len(colours("release")) == len(colours("shard")) == 1
    assert colours("release") != colours("shard")


@pytest.mark.slow
def test_llama_3_8b_stays_usable(view, command, tmp_path):
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    command("capture", "config.json", "--dtype", "bf16", "-o", "llama.graph")
    page = view("llama.graph", "-rzero3", "-rsimplify", "-Dworld=8")
    assert int(re.sub(r"\D", "", page.texts("#after")[0])) > 8000
    assert len(page.find(".row")) < 200

    page.search("layers_31_mlp_up_proj_weight_full")
    assert page.texts("#matches") == ["1 of 3"]
    assert page.find(".chosen")[0].is_displayed()
    assert page.texts("details[open] > summary")[-2].startswith("model.layers.31.mlp.up_proj")
    assert re.search("made by shard.*modeling_llama.py", page.texts("#inspector")[0])
    assert len(page.find(".row")) < 400

    page.find("#inspector g")[0].click()
    assert "comm.all_gather" in page.texts(".chosen")[0]

    page.browser.find_element(By.XPATH, "//button[starts-with(., 'release')]").click()
    page.search("comm.")
    releases = command("rewrite", "llama.graph", "-rzero3", "-rsimplify", "-Dworld=8").stdout
    assert page.texts("#matches") == [f"1 of {releases.count('comm.release')}"]


def test_names_stay_text_in_the_page(view, marked_up):
    page = view(marked_up, "-rddp")
    page.search("onerror")
    page.find("#next")[0].click()
    assert page.texts("#inspector")[0].endswith(f"Module{MARKUP}Source{MARKUP}")
    assert page.browser.title == page.texts("h1")[0] == marked_up.name
    assert page.find("img") == []
    assert page.browser.execute_script("return window.hit") is None


def drawn_texts(dot):
    drawing = subprocess.run(
        ["dot", "-Tsvg"], input=dot, capture_output=True, text=True, check=True
    )
    assert drawing.stderr == ""
    return [text.text for text in ElementTree.fromstring(drawing.stdout).iterfind(".//{*}text")]


def test_names_stay_text_in_graphviz(command, marked_up):
    assert MARKUP in drawn_texts(command("view", marked_up, "-o", "-").stdout)


def test_graphviz_draws_every_node_and_use(command, root):
    arguments = (root / "docs/examples/linear.graph", "-rzero3", "-Dworld=2")
    dot = command("view", *arguments, "-o", "-").stdout
    lines = re.findall(r"^  (.*?)(?: \{.*)?$", command("rewrite", *arguments).stdout, re.MULTILINE)
    texts = drawn_texts(dot)
    assert [line for line in lines if line not in texts] == []
    assert texts.count("made by release") == 2
    assert dot.count("->") == sum(line.rpartition(" = ")[2].count("%") for line in lines)


def test_the_chart_shows_the_predicted_step(view, root):
    page = view(root / "rules/samples/layers.graph", "-r", "zero3", "-D", "world=2")
    page.find("#plan-toggle")[0].click()
    assert page.texts("#plan-table")[0].startswith("Predicted")
    outlines = {path.get_attribute("class"): path for path in page.find("#plan path")}
    assert outlines["stall"].get_attribute("d").count("M") == 8
    assert all(path.size["width"] > 300 for path in outlines.values())
    assert not view(root / "rules/samples/step.graph").find("#plan-toggle")[0].is_displayed()
