"""Editor support: a language server, and a Pygments lexer."""
