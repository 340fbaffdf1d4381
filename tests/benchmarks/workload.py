"""The graphs and rules of the rewriting benchmark, in a form that each engine's adapter spells.

A node is (operator, operands), and an operand is the index of an earlier node or an input. A
pattern is a variable's name or (operator, patterns...).
"""

import itertools

INPUTS = ["x", "a", "b"]

# Each block holds one match for each of the three rules, and near misses between them. A negative
# operand counts back from the node itself.
BLOCK = [
    *[("neg", -1), ("neg", -1), ("relu", -1)],
    *[("mm", -1, "a"), ("add", -1, "b"), ("tanh", -1)],
    *[("sigmoid", -1), ("mul", -2, -1)],
    *[("neg", -1), ("relu", -1), ("neg", -1)],
    *[("mm", -1, "a"), ("mul", -1, "b"), ("add", -1, "b")],
    *[("sigmoid", -1), ("mul", "b", -1)],
    *[("cos", -1), ("add", -1, "a"), ("sin", -1), ("tanh", -1)],
]

RULES = [
    (("neg", ("neg", "x")), "x"),
    (("add", ("mm", "x", "y"), "z"), ("addmm", "z", "x", "y")),
    (("mul", "x", ("sigmoid", "x")), ("silu", "x")),
]


def blocks(count):
    def operand(given, position):
        return given if isinstance(given, str) else position + given if position else "x"

    nodes = itertools.islice(itertools.cycle(BLOCK), count)
    return [(op, [operand(o, i) for o in operands]) for i, (op, *operands) in enumerate(nodes)]


def rules(count):
    """Those beyond the first three share their roots, but their innermost operator is absent."""
    middle = ["rsqrt", "relu", "tanh", "sigmoid", "cos", "sin", "exp", "log", "sqrt", "abs"]
    absent = ["floor", "ceil", "trunc", "erf", "asin", "acos", "atan"]
    further = [
        (
            (root, (u, (v, "x")), *(["y"] if root != "neg" else [])),
            "x" if root == "neg" else (root, "x", "y"),
        )
        for v, u, root in itertools.product(absent, middle, ["neg", "add", "mul"])
    ]
    return (RULES + further)[:count]


def firings(nodes):
    return len(RULES) * (len(nodes) // len(BLOCK))
