"""Matching a file's lines with those of its conversion. difflib's own search takes quadratic time."""

import difflib
import re
from collections.abc import Iterator

_ADDED = re.compile(
    r"import globalmode\.script( as \w+)?|@\w+\.forward|"
    r"|if __name__ == .__main__.:|globalmode\.script\.lead\(\)"
)
_NO_NEWLINE = "\n\\ No newline at end of file\n"


def unchanged(old: list[str], new: list[str]) -> Iterator[tuple[int, int]]:
    """The indices of equal lines. A conversion edits lines in place, and adds only blanks and `_ADDED`."""
    at = 0
    for index, line in enumerate(new):
        if at < len(old) and line == old[at]:
            yield at, index
            at += 1
        elif not _ADDED.fullmatch(line.removeprefix("\xef\xbb\xbf").strip()):
            at += 1


class _Matcher(difflib.SequenceMatcher[str]):
    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        self._blocks: list[difflib.Match] = []
        for a, b in unchanged(old, new):
            last = self._blocks[-1] if self._blocks else None
            if last and (last.a + last.size, last.b + last.size) == (a, b):
                self._blocks[-1] = last._replace(size=last.size + 1)
            else:
                self._blocks.append(difflib.Match(a, b, 1))
        self._blocks.append(difflib.Match(len(old), len(new), 0))

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks


def unified_diff(before: bytes, after: bytes, label: bytes) -> bytes:
    """A diff of the bytes as they are, which `patch -p0` applies."""
    old, new = (re.findall(r".*\n|.+", data.decode("latin-1")) for data in (before, after))
    lines = []
    for hunk in _Matcher(old, new).get_grouped_opcodes():
        first, last = hunk[0], hunk[-1]
        lines.append(f"@@ -{first[1] + 1},{last[2] - first[1]} +{first[3] + 1},{last[4] - first[3]} @@\n")
        for tag, a, a_end, b, b_end in hunk:
            lines += [(" " if tag == "equal" else "-") + line for line in old[a:a_end]]
            lines += [] if tag == "equal" else ["+" + line for line in new[b:b_end]]
    text = "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines)
    return b"--- %b\n+++ %b\n%b" % (label, label, text.encode("latin-1"))
