"""Times the language server's answers on the largest standard sets, beside `regraft check`."""

import itertools
import json
import statistics
import subprocess
import time
from pathlib import Path

RULES = Path(__file__).parents[2] / "rules"
GRAPH = RULES / "samples/models/llama.graph"
ROUNDS = 40


class Server:
    """A bare client, so that the times hold little but the server's."""

    def __init__(self, *flags):
        words = ["regraft", "lsp", *flags]
        self.process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.numbers = itertools.count()
        self.ask("initialize", capabilities={})

    def tell(self, method, extra=(), **parameters):
        body = json.dumps(dict(extra, jsonrpc="2.0", method=method, params=parameters)).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self.process.stdin.flush()

    def wait(self, key, value):
        while True:
            length = int(self.process.stdout.readline().split(b":")[1])
            message = json.loads(self.process.stdout.read(length + 2))
            if message.get(key) == value:
                return message

    def ask(self, method, **parameters):
        self.tell(method, {"id": (number := next(self.numbers))}, **parameters)
        return self.wait("id", number)["result"]

    def close(self):
        self.ask("shutdown")
        self.process.communicate()


def timed(action):
    start = time.perf_counter()
    action()
    return 1e3 * (time.perf_counter() - start)


def measure(file):
    """Each round types a line, so nothing is answered from an earlier one."""
    server, name = Server("--graph", GRAPH), {"uri": file.as_uri()}
    text, versions = file.read_text(), itertools.count(1)
    server.tell("textDocument/didOpen", textDocument=name | {"text": text, "version": 0})
    server.wait("method", "textDocument/publishDiagnostics")
    line = "def _typed(x) = aten.mm(x, x)"

    def edit():
        change = {"text": f"{text}{line}  # {(version := next(versions))}\n"}
        document = name | {"version": version}
        server.tell("textDocument/didChange", textDocument=document, contentChanges=[change])

    def diagnose():
        edit()
        if server.wait("method", "textDocument/publishDiagnostics")["params"]["diagnostics"]:
            raise SystemExit(f"{file.name} has diagnostics")

    def asking(method, after=""):
        place = {"line": text.count("\n"), "character": line.index(after) + len(after)}
        return lambda: server.ask(f"textDocument/{method}", textDocument=name, position=place)

    actions = {
        "Diagnostics after an edit": diagnose,
        "Completion of `aten.`": asking("completion", "aten."),
        "Completion of any name": asking("completion", "mm("),
        "Hover": asking("hover", "aten.m"),
        "Definition": asking("definition", "aten.m"),
        "Formatting": asking("formatting"),
    }
    rounds = [[timed(action) for action in actions.values()] for _ in range(ROUNDS)]
    server.close()
    times = dict(zip(actions, zip(*rounds, strict=True), strict=True))
    words = ["regraft", "check", file]
    times["`regraft check`"] = [
        timed(lambda: subprocess.run(words, check=True, capture_output=True)) for _ in range(ROUNDS)
    ]
    return times


def report():
    """The longest file, and the set that brings in the most."""
    longest = max(RULES.glob("*.rules"), key=lambda file: file.stat().st_size)
    files = [longest, RULES / "pipeline_parallel.rules"]
    columns = [measure(file) for file in files]
    print(f"\n| ms, median and slowest of {ROUNDS} | {' | '.join(f.stem for f in files)} |")
    print("|---|---|---|")
    for row in columns[0]:
        cells = (f"{statistics.median(each[row]):.1f}, {max(each[row]):.1f}" for each in columns)
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    report()
