"""The language server, over standard input and output."""

from functools import lru_cache
from importlib.metadata import version
from pathlib import Path

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import from_fs_path, to_fs_path
from pygls.workspace import TextDocument

from ..diagnostics import ArchError, Diagnostic, Span
from ..syntax.formatter import formatted
from .document import Document

SEVERITIES = {
    "error": types.DiagnosticSeverity.Error,
    "warning": types.DiagnosticSeverity.Warning,
    "advice": types.DiagnosticSeverity.Information,
}

server = LanguageServer("archdsl", version("archdsl"))


def _path(uri: str) -> Path:
    return Path(to_fs_path(uri) or uri.replace(":", "-").replace("/", "-"))  # an unsaved file has no path


def _texts() -> tuple[tuple[Path, str], ...]:
    opened = server.workspace.text_documents.values()
    return tuple((_path(each.uri), each.source.replace("\r\n", "\n").replace("\ufeff", " ", 1)) for each in opened)


@lru_cache(maxsize=16)
def _analysed(path: Path, texts: tuple[tuple[Path, str], ...]) -> Document:
    return Document(path, dict(texts))


def _document(uri: str) -> Document:
    return _analysed(_path(uri), _texts())


def _position(text: str, offset: int) -> types.Position:
    start = text.rfind("\n", 0, offset) + 1
    return types.Position(
        text.count("\n", 0, offset), server.workspace.position_codec.client_num_units(text[start:offset])
    )


def _range(span: Span) -> types.Range:
    return types.Range(_position(span.source.text, span.start), _position(span.source.text, span.end))


def _offset(document: Document, position: types.Position) -> int:
    lines = [f"{line}\n" for line in document.source.text.split("\n")]
    place = server.workspace.position_codec.position_from_client_units(lines, position)
    return sum(map(len, lines[: place.line])) + place.character


def _diagnostic(document: Document, found: Diagnostic) -> types.Diagnostic | None:
    lines = [found.message, *found.notes, *filter(None, [found.hint])]
    span = found.span
    if span and span.source.name != document.source.name:
        if found.severity == "advice":
            return None
        lines, span = [f"in {span}: {lines[0]}", *lines[1:]], None
    where = _range(span or Span(document.source, 0, 0))
    return types.Diagnostic(where, "\n".join(lines), SEVERITIES[found.severity], found.code, source="archdsl")


def _publish(opened: TextDocument) -> None:
    def send(diagnostics: list[Diagnostic]) -> None:
        converted = [_diagnostic(document, found) for found in diagnostics]
        parameters = types.PublishDiagnosticsParams(opened.uri, list(filter(None, converted)), opened.version)
        server.text_document_publish_diagnostics(parameters)

    document = _document(opened.uri)
    send(list(document.problems))
    if advice := document.advice():  # it takes as long again, and errors shouldn't wait for it
        send([*document.problems, *advice])


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
@server.feature(types.TEXT_DOCUMENT_DID_SAVE)
def changed(parameters: types.DidChangeTextDocumentParams) -> None:
    """The file itself comes first, and then the open files that import it."""
    _analysed.cache_clear()  # a file that isn't open may have changed too
    uri = parameters.text_document.uri
    _publish(server.workspace.get_text_document(uri))
    for other in list(server.workspace.text_documents.values()):
        if other.uri != uri and _path(uri).resolve() in _document(other.uri).sources.files:
            _publish(other)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def closed(parameters: types.DidCloseTextDocumentParams) -> None:
    server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(parameters.text_document.uri, []))


@server.feature(types.TEXT_DOCUMENT_INLAY_HINT)
def inlay_hints(parameters: types.InlayHintParams) -> list[types.InlayHint]:
    document = _document(parameters.text_document.uri)
    start, end = (_offset(document, position) for position in (parameters.range.start, parameters.range.end))
    return [
        types.InlayHint(_position(document.source.text, offset), label, types.InlayHintKind.Type, padding_left=True)
        for offset, label in document.shapes()
        if start <= offset <= end
    ]


@server.feature(types.TEXT_DOCUMENT_HOVER)
def hover(parameters: types.HoverParams) -> types.Hover | None:
    document = _document(parameters.text_document.uri)
    text = document.hover(_offset(document, parameters.position))
    return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text)) if text else None


@server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=["@", "("]))
def completion(parameters: types.CompletionParams) -> list[types.CompletionItem]:
    document = _document(parameters.text_document.uri)
    found = document.completions(_offset(document, parameters.position))
    return [
        types.CompletionItem(name, detail=detail, sort_text=f"{rank:04}")
        for rank, (name, detail) in enumerate(found.items())
    ]


@server.feature(types.TEXT_DOCUMENT_DEFINITION)
def definition(parameters: types.DefinitionParams) -> types.Location | None:
    uri = parameters.text_document.uri
    document = _document(uri)
    if not (span := document.definition(_offset(document, parameters.position))):
        return None
    is_here = span.source.name == document.source.name
    return types.Location(uri if is_here else str(from_fs_path(str(Path(span.source.name).resolve()))), _range(span))


@server.feature(types.TEXT_DOCUMENT_FORMATTING)
def formatting(parameters: types.DocumentFormattingParams) -> list[types.TextEdit] | None:
    source = _document(parameters.text_document.uri).source
    try:
        return [types.TextEdit(_range(Span(source, 0, len(source.text))), formatted(source))]
    except ArchError:
        return None  # its diagnostics say why
