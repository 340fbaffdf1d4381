"""What `regraft lsp` does with an editor that misbehaves. No client library sends this."""

import json
import subprocess

import pytest


def framed(body):
    body = body if isinstance(body, bytes) else json.dumps({"jsonrpc": "2.0"} | body).encode()
    return b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


def request(number, method, **parameters):
    return framed({"id": number, "method": method, "params": parameters})


START = request(0, "initialize", capabilities={})
END = request(99, "shutdown") + framed({"method": "exit"})
FILE = {"uri": "file:///nowhere/my.rules"}
OPEN = framed({"method": "textDocument/didOpen", "params": {"textDocument": FILE | {"text": ""}}})


def session(stream, status=0):
    """The id of each reply, with its error code."""
    done = subprocess.run(["regraft", "lsp"], input=stream, capture_output=True, timeout=60)
    assert done.returncode == status, done.stderr
    messages = [
        json.loads(part.partition(b"\r\n\r\n")[2])
        for part in done.stdout.split(b"Content-Length: ")[1:]
    ]
    return [(m["id"], m.get("error", {}).get("code")) for m in messages if "method" not in m]


DEEP = b"[" * 200_000 + b"]" * 200_000
MISTAKES = {
    "not JSON": (framed(b"{oops"), [(None, -32700)]),
    "not UTF-8": (framed(b'{"method": "\xff"}'), [(None, -32700)]),
    "empty": (framed(b""), [(None, -32700)]),
    "a list": (framed(b"[1]"), [(None, -32600)]),
    "a number for a method": (framed({"id": 1, "method": 2}), [(1, -32600)]),
    "a deep id": (framed(b'{"method": "a", "id": %b}' % DEEP), [(None, -32600)]),
    "deep parameters": (
        framed(
            b'{"id": 1, "method": "textDocument/hover", "params": {"textDocument": {"uri": %b}}}'
            % DEEP
        ),
        [(1, -32602)],
    ),
    "deep settings": (
        framed(
            b'{"method": "workspace/didChangeConfiguration", "params": {"settings": {"sets": %b}}}'
            % DEEP
        ),
        [],
    ),
    "an unknown method": (request("é", "textDocument/rename"), [("é", -32601)]),
    "an unknown notification": (framed({"method": "$/whatever"}), []),
    "no parameters": (framed({"id": 1, "method": "textDocument/hover"}), [(1, -32602)]),
    "no position": (OPEN + request(1, "textDocument/hover", textDocument=FILE), [(1, -32602)]),
    "a file that is not open": (
        request(1, "textDocument/codeLens", textDocument=FILE),
        [(1, None)],
    ),
    "no changes": (
        OPEN
        + framed(
            {
                "method": "textDocument/didChange",
                "params": {"textDocument": FILE, "contentChanges": []},
            }
        ),
        [],
    ),
    "an answer to nothing": (framed({"id": 7, "result": None}), []),
    "a second start": (START, [(0, -32600)]),
    "noise before a header": (b"hello\r\n\r\n" + b"x" * 100_000, []),
    "more than it said": (b"Content-Length: 2\r\n\r\n{}}}", [(None, -32600)]),
    "other headers": (b"content-length:2\nContent-Type: any\n\n{}", [(None, -32600)]),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_bad_message_gets_its_error_and_the_session_goes_on(name):
    stream, replies = MISTAKES[name]
    assert session(START + stream + END) == [(0, None), *replies, (99, None)]


@pytest.mark.parametrize("length", [b"99999999999", b"9" * 30, b"-1", b"many"])
def test_an_impossible_length_ends_the_session(length):
    stream = START + b"Content-Length: %b\r\n\r\n" % length + END
    assert session(stream, status=1) == [(0, None), (None, -32700)]


def test_requests_before_the_start_and_after_the_shutdown_are_refused():
    stream = request(1, "shutdown") + OPEN + START + request(2, "shutdown") + END
    assert session(stream) == [(1, -32002), (0, None), (2, None), (99, -32600)]


@pytest.mark.parametrize("rest", [b"", END[:10], END[:30], framed({"method": "exit"})])
def test_an_editor_that_leaves_without_a_shutdown(rest):
    assert session(START + OPEN + rest, status=1) == [(0, None)]


def test_an_editor_that_stops_reading():
    with subprocess.Popen(
        ["regraft", "lsp"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        server.stdout.close()
        server.stdin.write(START + OPEN + END)
        server.stdin.close()
        assert server.wait(60) == 0


def test_an_editor_that_dies_while_its_pipe_stays_open():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(["cat"], **pipes) as editor,
        subprocess.Popen(["regraft", "lsp"], **pipes) as server,
    ):
        server.stdin.write(request(0, "initialize", capabilities={}, processId=editor.pid))
        server.stdin.flush()
        assert server.stdout.readline().startswith(b"Content-Length")
        editor.communicate()
        assert server.wait(60) == 1
