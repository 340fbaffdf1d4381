"""The examples build against an installation that has been moved, and the package's own checks."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import regraft
from conftest import ROOT

EXAMPLES = ROOT / "docs/examples"


def run(*words, status=0, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", Path(shutil.which("regraft")).parents[1], "--prefix", folder / "a")
    return (folder / "a").rename(folder / "moved")


def configure(source, folder, prefix, **options):
    paths = f"-DCMAKE_PREFIX_PATH={prefix};{sys.prefix}"
    return run("cmake", "-S", source, "-B", folder, "-GNinja", paths, **options)


def built(name, folder, prefix):
    configure(EXAMPLES / name, folder, prefix)
    run("cmake", "--build", folder)
    return folder / name


def test_the_calculator_compiles_a_program(prefix, tmp_path):
    calculator, folder = built("calculator", tmp_path, prefix), EXAMPLES / "calculator"
    code = run(calculator, folder / "calc.rules", folder / "sample.calc")
    assert "// line 3: fold" in code
    assert re.findall(r" (<<|[-+*]) ", code.partition("main")[2]) == ["<<", "+"]
    run("gcc", "-x", "c", "-", "-o", tmp_path / "sample", input=code)
    assert run(tmp_path / "sample", input="5 9") == "80\n"
    run(tmp_path / "sample", input="5", status=1)  # the unused read is still there
    (tmp_path / "bad.calc").write_text("x = 1\nprint x + y\n")
    assert "bad.calc:2:11: error" in run(
        calculator, folder / "calc.rules", tmp_path / "bad.calc", status=1
    )


def test_the_c_program_builds_with_cmake_and_with_pkg_config(prefix, tmp_path):
    printed = run(built("c_host", tmp_path, prefix))
    assert "hw.rules:5: drop_full_turn fired at gate 2" in printed
    assert "  return %x\n" in printed
    assert re.findall(r"^(\w+) at line (\d)", printed, re.MULTILINE) == [
        *(("failed", line) for line in "1105"),
        ("stopped", "0"),
    ]
    if not shutil.which("pkg-config"):
        pytest.skip("there is no pkg-config")
    (libraries,) = {file.parents[1] for file in prefix.rglob("regraft.pc")}
    env = os.environ | {"PKG_CONFIG_PATH": str(libraries / "pkgconfig")}
    flags = run("pkg-config", "--cflags", "--libs", "regraft", env=env).split()
    strict = "-std=c99", "-Wall", "-Werror", "-pedantic", f"-Wl,-rpath,{libraries}"
    run("gcc", *strict, EXAMPLES / "c_host/main.c", *flags, "-o", tmp_path / "plain")
    assert run(tmp_path / "plain") == printed


def test_the_manuals_cpp_program(prefix, tmp_path):
    (code,) = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/embedding.md").read_text(), re.DOTALL)
    (library,) = prefix.rglob("libregraft.so")
    flags = "-std=c++20", f"-I{prefix}/include", library, f"-Wl,-rpath,{library.parent}"
    run("g++", *flags[:2], "-xc++", "-", "-xnone", *flags[2:], "-o", tmp_path / "flips", input=code)
    assert re.search(r"^drop_even at 41\n.*  return %c\n", run(tmp_path / "flips"), re.DOTALL)


def test_a_cpp_program_trains_without_python(prefix, tmp_path):
    program = built("run_graph", tmp_path, prefix)
    printed = run(program, EXAMPLES / "linear.graph", env={})
    assert "gather" in printed
    assert re.findall(r"loss (\S+)", printed) == ["1", "0.25", "0.0625"]
    assert printed.count("section backward gives the norm 45.25") == 2
    assert not re.search(r"lib(torch_)?python", run("ldd", program))


def test_an_unknown_component_is_not_found(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(p NONE)\n"
        "find_package(regraft REQUIRED COMPONENTS kernels)\n"
    )
    assert "engine and runtime" in configure(tmp_path, tmp_path / "build", prefix, status=1)


def test_a_project_can_hold_regraft_as_a_subdirectory(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(host C CXX)\n"
        f'add_subdirectory("{ROOT}" regraft)\nadd_subdirectory("{EXAMPLES}/c_host" c_host)\n'
    )
    configure(tmp_path, tmp_path / "build", "")
    commands = run("ninja", "-C", tmp_path / "build", "-t", "commands")
    assert "libregraft.so" in commands
    assert "regraft_tools" not in commands
    assert (tmp_path / "build/regraft/share/regraft/rules/zero3.rules").exists()


def test_the_installed_command_finds_its_sets(prefix):
    assert "shard" in run(prefix / "bin/regraft", "check", "zero3")


def test_the_library_shows_only_its_interface(prefix):
    headers = "".join(file.read_text() for file in (prefix / "include/regraft").iterdir())
    assert not re.search(r"#include [<\"](boost/spirit|ATen|c10|torch)", headers)
    (library,) = prefix.rglob("libregraft.so")
    assert "torch" not in run("ldd", library)
    defined = run("nm", "-DC", "--defined-only", library)
    assert not re.search(r" T regraft::impl", defined)
    declared = set(
        re.findall(r"\b(regraft_\w+)\(", (prefix / "include/regraft/regraft.h").read_text())
    )
    assert declared == set(re.findall(r" T (regraft_\w+)$", defined, re.MULTILINE))
    needed = run("nm", "-DC", "--undefined-only", library)
    assert not re.search(r"\b(_?exit|getenv|f?printf|puts|std::cout|std::cerr)\b", needed)


@pytest.mark.parametrize(
    ("record", "message"),
    [("1.13.0+cu117 11.7\n", "against PyTorch 1.13.0+cu117 for CUDA 11.7"), (None, "without its")],
)
def test_another_pytorch_is_a_clear_message(record, message, tmp_path):
    package = tmp_path / "regraft"
    package.mkdir()
    for file in Path(regraft.__file__).parent.iterdir():
        if file.name != "built_against.txt":
            (package / file.name).symlink_to(file)
    if record:
        (package / "built_against.txt").write_text(record)
    python = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "status": 1}
    program = "import regraft; regraft.RuleSet('simplify'); print('engine'); regraft.compile"
    printed = run(sys.executable, "-c", program, **python)
    assert printed.startswith("engine\n")
    assert message in printed
    assert message in run("regraft", "run", EXAMPLES / "linear.graph", **python)


def test_a_build_names_all_missing_libraries_at_once(root, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    hiding = [f"-DCMAKE_FIND_ROOT_PATH_MODE_{kind}=ONLY" for kind in ("INCLUDE", "PACKAGE")]
    words = ["cmake", "-S", root, "-B", tmp_path, "-GNinja", f"-DCMAKE_FIND_ROOT_PATH={empty}"]
    done = subprocess.run([*words, *hiding], capture_output=True, text=True)
    assert done.returncode != 0
    assert "apt install libboost1.81-dev nlohmann-json3-dev libcli11-dev" in done.stderr
