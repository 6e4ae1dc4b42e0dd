"""The language server through pygls's own client, and the other help for editors and shells."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from lsprotocol import types
from pygls.lsp.client import LanguageClient
from pygments.lexers import get_lexer_for_filename
from pygments.token import Error, Keyword, Name

from archdsl.elaborate import bundled_specs
from archdsl.syntax import KEYWORDS

TEXT = """\
from 'parts.arch' import Stem
network Net(input = 3x8x8, width = 4) {
    '🙂': Stem -> first: conv(width, 3)
    repeat 2 { maxpool(2) }
    @first ->  relu
}
"""


def at(word, text=TEXT):
    """The position of a word's second character, in UTF-16 units."""
    before = text[: text.index(word) + 1].split("\n")
    return types.Position(len(before) - 1, len(before[-1].encode("utf-16-le")) // 2)


async def edit_session(folder):
    client, published = LanguageClient("test", "1"), asyncio.Queue()
    client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda parameters: published.put_nowait(parameters))
    await client.start_io(sys.executable, "-m", "archdsl", "lsp")
    try:
        await client.initialize_async(types.InitializeParams(types.ClientCapabilities()))
        client.initialized(types.InitializedParams())
        file = types.TextDocumentIdentifier((folder / "net.arch").as_uri())
        client.text_document_did_open(
            types.DidOpenTextDocumentParams(types.TextDocumentItem(file.uri, "arch", 1, TEXT))
        )
        assert not (await published.get()).diagnostics
        assert [found.code for found in (await published.get()).diagnostics] == ["unused"]

        everything = types.Range(types.Position(0, 0), types.Position(6, 0))
        hints = await client.text_document_inlay_hint_async(types.InlayHintParams(file, everything))
        assert [hint.label for hint in hints] == ["5x8x8", "4x6x6", "4x3x3, 4x1x1", "4x6x6"]
        assert hints[0].position == types.Position(2, 14)

        hover = (await client.text_document_hover_async(types.HoverParams(file, at("conv")))).contents.value
        assert all(words in hover for words in ("kernel_size", "184 parameters", "receptive field 3x3"))

        async def definition(word):
            found = await client.text_document_definition_async(types.DefinitionParams(file, at(word)))
            return Path(found.uri).name, found.range.start.line, found.range.start.character

        assert await definition("Stem ->") == ("parts.arch", 1, 6)
        assert await definition("width, 3") == ("net.arch", 1, 27)
        assert await definition("first ->  ") == ("net.arch", 2, 18)

        async def completions(word):
            return [
                item.label
                for item in await client.text_document_completion_async(types.CompletionParams(file, at(word)))
            ]

        assert {"padding = ", "width", "Stem", "batchnorm"} <= set(await completions("width, 3"))
        assert await completions("first ->  ") == ["in", "first"]

        [edit] = await client.text_document_formatting_async(
            types.DocumentFormattingParams(file, types.FormattingOptions(4, True))
        )
        assert edit.new_text == TEXT.replace("->  ", "-> ")

        start = at("conv")
        change = types.TextDocumentContentChangePartial(types.Range(start, start), "o")
        client.text_document_did_change(
            types.DidChangeTextDocumentParams(types.VersionedTextDocumentIdentifier(2, file.uri), [change])
        )
        [found] = (await published.get()).diagnostics
        assert "did you mean 'conv'?" in found.message
        assert found.range.start == types.Position(2, start.character - 1)
        await client.shutdown_async(None)
        client.exit(None)
    finally:
        await client.stop()


def test_the_language_server(spec, tmp_path):
    spec("# parts\nblock Stem { conv(5, 1) -> relu }\n", "parts.arch")
    asyncio.run(asyncio.wait_for(edit_session(tmp_path), 60))


def test_the_pygments_lexer():
    lexer = get_lexer_for_filename("net.arch")
    tokens = {token for path in bundled_specs().values() for token in lexer.get_tokens(path.read_text())}
    assert not [text for kind, text in tokens if kind is Error]
    assert {(Keyword, "repeat"), (Name.Builtin, "conv"), (Name.Class, "ExpNet"), (Name.Label, "stem")} <= tokens


def test_the_textmate_grammar_knows_every_keyword():
    grammar = json.loads((Path(__file__).parents[1] / "editors/vscode/arch.tmLanguage.json").read_text())
    patterns = {pattern.get("name"): re.compile(pattern["match"]) for pattern in grammar["patterns"]}
    assert set(re.findall(r"\w\w+", patterns["keyword.control.arch"].pattern)) == set(KEYWORDS)


def test_shell_completion(spec):
    spec("", "vgg_mine.arch")
    environment = os.environ | {
        "_ARCHDSL_COMPLETE": "bash_complete",
        "COMP_WORDS": "archdsl check vgg_",
        "COMP_CWORD": "2",
    }
    result = subprocess.run(
        [sys.executable, "-m", "archdsl"], env=environment, capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["plain,vgg_torchvision", "plain,vgg_mine.arch"]


def test_watch_draws_again_when_an_import_is_saved(spec, tmp_path):
    part = spec("block Part { relu }", "part.arch")
    spec("from 'part.arch' import Part\nnetwork Net(input = 4) { Part }")
    command = [sys.executable, "-m", "archdsl", "graph", "net.arch", "-o", "net.dot", "--watch"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for text, line in (
                ("block Part { tnah }", "wrote"),
                ("block Part { tanh }", "did you mean"),
                (None, "wrote"),
            ):
                assert any(line in shown for shown in process.stderr)
                time.sleep(0.1)
                if text:
                    spec(text, "new.arch").replace(part)
        finally:
            process.kill()
    assert "tanh" in (tmp_path / "net.dot").read_text()
