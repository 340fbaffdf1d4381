"""An editor for the tests of `regraft lsp`, on pytest-lsp's client."""

import asyncio
import contextlib
import re

from lsprotocol import types
from pytest_lsp import ClientServerConfig, client_capabilities

PATIENCE = 60  # seconds


def position(text, offset):
    """As an editor counts: lines end in any of three ways, and columns are units of UTF-16."""
    *lines, last = re.split(r"\r\n|\r|\n", text[:offset])
    return types.Position(len(lines), len(last.encode("utf-16-le")) // 2)


def offset(text, place):
    start = [0, *(end.end() for end in re.finditer(r"\r\n|\r|\n", text))][place.line]
    return start + len(text[start:].encode("utf-16-le")[: 2 * place.character].decode("utf-16-le"))


def covered(text, span):
    return text[offset(text, span.start) : offset(text, span.end)]


class Buffer:
    """An open file. In a text that it is given, ‸ marks the cursor."""

    def __init__(self, client, uri, text):
        self.client, self.uri, self.version = client, uri, 1
        self.name = types.TextDocumentIdentifier(uri)
        self._take(text)
        client.diagnostics.pop((uri, self.version), None)
        item = types.TextDocumentItem(uri, "regraft", self.version, self.text)
        client.text_document_did_open(types.DidOpenTextDocumentParams(item))

    def _take(self, text):
        self.text, self.cursor = text.replace("‸", ""), position(text, max(text.find("‸"), 0))

    def write(self, text):
        self._take(text)
        self.version += 1
        name = types.VersionedTextDocumentIdentifier(self.version, self.uri)
        change = types.TextDocumentContentChangeWholeDocument(self.text)
        self.client.text_document_did_change(types.DidChangeTextDocumentParams(name, [change]))
        return self

    def close(self):
        self.version = None
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(self.name))

    async def diagnostics(self):
        """The next that are published for its present text."""
        while (self.uri, self.version) not in self.client.diagnostics:
            await self.client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        return list(self.client.diagnostics.pop((self.uri, self.version)))

    async def problems(self):
        return [(covered(self.text, each.range), each.message) for each in await self.diagnostics()]

    async def completions(self):
        asked = types.CompletionParams(self.name, self.cursor)
        found = await self.client.text_document_completion_async(asked)
        return {item.label: item for item in reversed(found.items)}

    async def hover(self):
        asked = types.HoverParams(self.name, self.cursor)
        found = await self.client.text_document_hover_async(asked)
        return found and found.contents.value

    async def definition(self):
        asked = types.DefinitionParams(self.name, self.cursor)
        found = await self.client.text_document_definition_async(asked)
        return found and found[0]

    async def signatures(self):
        asked = types.SignatureHelpParams(self.name, self.cursor)
        return await self.client.text_document_signature_help_async(asked)

    async def formatted(self):
        asked = types.DocumentFormattingParams(self.name, types.FormattingOptions(2, True))
        text = self.text
        for edit in await self.client.text_document_formatting_async(asked) or []:
            start, end = offset(text, edit.range.start), offset(text, edit.range.end)
            text = text[:start] + edit.new_text + text[end:]
        return text

    async def lenses(self):
        found = await self.client.text_document_code_lens_async(types.CodeLensParams(self.name))
        return {covered(self.text, lens.range).split()[-1]: lens.command.title for lens in found}


class Editor:
    def __init__(self, client, folder):
        self.client, self.folder, self.refreshes = client, folder, 0

    def open(self, text, name="my.rules"):
        return Buffer(self.client, (self.folder / name).as_uri(), text)

    def configure(self, settings):
        self.client.workspace_did_change_configuration(types.DidChangeConfigurationParams(settings))


@contextlib.asynccontextmanager
async def editing(folder, *flags, settings=None, configuration=None, like="visual-studio-code"):
    """A session, which must end cleanly and in time."""
    client = await ClientServerConfig(["regraft", "lsp", *map(str, flags)]).start()
    editor = Editor(client, folder)

    @client.feature(types.WORKSPACE_CODE_LENS_REFRESH)
    def refresh(*_):
        editor.refreshes += 1

    del client.protocol.fm.features[types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS]

    @client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
    def keep_by_version(published):
        client.diagnostics[published.uri, published.version] = published.diagnostics

    client.set_configuration(configuration, section="regraft")
    capabilities = client_capabilities(like) if like else types.ClientCapabilities()
    start = types.InitializeParams(
        capabilities, root_uri=folder.as_uri(), initialization_options=settings
    )
    try:
        async with asyncio.timeout(PATIENCE):
            offered = (await client.initialize_session(start)).capabilities
            editor.colours = offered.semantic_tokens_provider.legend.token_types
            yield editor
            await client.shutdown_session()
        assert (client.error, client.log_messages, client._server.returncode) == (None, [], 0)
    finally:
        if client._server.returncode is None:
            client._server.kill()
        await client.stop()
