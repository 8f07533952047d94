"""The messages that docs/troubleshooting.md quotes are those of the source."""

import ast
import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]


def strings(node):
    """The string literals below a node, without docstrings. An f-string's fields become "…"."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, ast.JoinedStr):
        yield "".join(p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    for child in ast.iter_child_nodes(node):
        yield from strings(child)


def quoted_messages():
    """The code spans in the first column of the page's tables of messages."""
    page = (REPOSITORY / "docs/troubleshooting.md").read_text()
    for table in re.findall(r"^\| Message \|.*\n.*\n((?:\|.*\n)+)", page, re.M):
        for row in table.splitlines():
            spans = re.findall(r"(`+)(.+?)\1", row.split("|")[1])
            assert spans, row
            yield from (text.strip() for _, text in spans)


def test_each_quoted_message_is_in_the_source():
    files = (REPOSITORY / "src").rglob("*.py")
    source = "\n".join(text for file in files for text in strings(ast.parse(file.read_text())))
    messages = list(quoted_messages())
    assert messages
    patterns = {m: ".*".join(re.escape(part.strip()) for part in m.split("…")) for m in messages}
    assert [m for m, pattern in patterns.items() if not re.search(pattern, source)] == []
