"""Just enough reading of C and CUDA to find code, given that clang-format has laid it out."""

import re

COMMENT_OR_STRING = re.compile(r'//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\])*"')
INCLUDE = re.compile(r'^#include "(.*)"', re.MULTILINE)


def blank(text: str) -> str:
    """Spaces in place of the text, so that what follows keeps its position and its line."""
    return re.sub(r"[^\n]", " ", text)


def without_comments(text: str) -> str:
    return COMMENT_OR_STRING.sub(lambda at: at[0] if at[0][0] == '"' else blank(at[0]), text)


def only_code(text: str) -> str:
    """The text with its comments and strings blanked."""
    return COMMENT_OR_STRING.sub(lambda at: blank(at[0]), text)


def closing_parenthesis(code: str, opening: int) -> int:
    depth = 0
    for at in range(opening, len(code)):
        depth += {"(": 1, ")": -1}.get(code[at], 0)
        if not depth:
            return at
    raise ValueError(f"a parenthesis is not closed: {code[opening : opening + 40]!r}")


def included_by(files: dict[str, str], name: str) -> set[str]:
    """That file, and those of `files` that it includes, directly or not."""
    headers = [header for header in INCLUDE.findall(files[name]) if header in files]
    return {name}.union(*(included_by(files, header) for header in headers))
