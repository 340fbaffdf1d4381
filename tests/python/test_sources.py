"""What must hold of the C++ sources, and no compiler checks."""

import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NAMESPACE = re.compile(r"namespace ?([\w:]*) \{$")
TYPE = re.compile(r"(?:class|struct|enum(?: class)?) (?:REGRAFT_\w+ )?([\w:]+)(?: final| :.*)* \{")


def linked_types(text):
    """The types that formatted source defines outside classes and unnamed namespaces."""
    namespaces = []
    for line in text.splitlines():
        if opened := NAMESPACE.match(line):
            namespaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif (defined := TYPE.match(line)) and all(namespaces):
            yield "::".join([*namespaces, defined[1]])


def test_no_two_types_share_a_name():
    # The linker would silently give both the same destructor, wherever it is not inlined.
    files = defaultdict(list)
    for folder in ("engine", "kernels", "runtime", "tests"):
        for file in (ROOT / folder).rglob("*.[ch]pp"):
            for name in linked_types(file.read_text()):
                files[name].append(file)
    assert {"regraft::Graph", "regraft::impl::Graph"} <= files.keys()
    assert {name: places for name, places in files.items() if len(places) > 1} == {}
