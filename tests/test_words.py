"""Messages for users do not name sky's inner processes."""

import ast
import re
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "sky"


def sentences_in(path):
    """Yields the strings that hold several words, apart from docstrings and the formats of logs."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    yield from (text for text in texts if isinstance(text, str) and " " in text and "%(" not in text)


def test_no_message_needs_the_words_keeper_or_guardian():
    sentences = [text for path in SOURCE.rglob("*.py") for text in sentences_in(path)]
    assert len(sentences) > 1000
    assert [text for text in sentences if re.search("keeper|guardian", text, re.IGNORECASE)] == []
