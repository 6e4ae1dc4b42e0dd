"""Highlighting for Pygments, and so for Sphinx, Jupyter and many others."""

from typing import Any, ClassVar

from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from ..ops import OPS
from ..syntax import KEYWORDS


class ArchLexer(RegexLexer):
    name = "archdsl"
    aliases: ClassVar[list[str]] = ["arch", "archdsl"]
    filenames: ClassVar[list[str]] = ["*.arch"]
    tokens: ClassVar[dict[str, Any]] = {
        "root": [
            (r"\s+", Whitespace),
            (r"#.*", Comment.Single),
            (r""""(\\.|[^"\\\n])*"|'(\\.|[^'\\\n])*'""", String),
            (r"[^\W\d][\w.]*(?=:\s)|@[\w.]*", Name.Label),
            (r"(block|network|train)( +)(\w+)", bygroups(Keyword, Whitespace, Name.Class)),
            (r"[^\W\d]\w*(?= *=[^=])", Name.Variable),
            (words(KEYWORDS, suffix=r"\b"), Keyword),
            (r"(?i:true|false|none)\b", Keyword.Constant),
            (words(tuple(OPS), suffix=r"\b"), Name.Builtin),
            (r"\d+([x×]\d+)+|(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?%?", Number),
            (r"\w+", Name),
            (r"[-+*/%=!<>]+", Operator),
            (r"[(){}\[\],.:|]", Punctuation),
        ]
    }
