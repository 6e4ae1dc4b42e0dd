"""Text to syntax tree. The tree is Lark's own; `grammar.lark` names its nodes."""

from .parser import KEYWORDS, Node, parse_expression, parse_file, split_at_commas, string_value

__all__ = ["KEYWORDS", "Node", "parse_expression", "parse_file", "split_at_commas", "string_value"]
