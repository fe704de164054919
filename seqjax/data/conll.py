"""CoNLL columns: a word and its tag on each line, and a blank line after each sentence."""

from collections.abc import Iterator
from typing import NamedTuple

from seqjax.data import formats
from seqjax.data.sources import Source
from seqjax.errors import UserError


class Sentence(NamedTuple):
    where: str
    words: list[str]
    tags: list[str]


def read_sentences(source: Source, encoding: str, columns: str) -> Iterator[Sentence]:
    """The word is the first column and the tag the last, unless `columns` numbers them."""
    places, sentence, width = _places(columns), None, 0
    for where, line in formats.read_lines(source, encoding):
        line = line.strip(" \t")
        if not line or line.startswith("-DOCSTART-"):
            if sentence:
                yield sentence
            sentence = None
            continue
        cells = line.split("\t") if "\t" in line else [cell for cell in line.split(" ") if cell]
        cells = [cell.strip(" ") for cell in cells]
        # A comment stands before its sentence. The word "#" with its tag has a row's form.
        if (
            not sentence
            and line.startswith("# ")
            and "\t" not in line
            and (len(cells) != (width or 2) or "=" in cells)
        ):
            continue
        width = width or len(cells)
        if len(cells) != width or width < max(2, places[0] + 1, places[1] + 1) or "\r" in line:
            raise _ragged(where, line, len(cells), width)
        word, tag = (cells[place] for place in places)
        if not (word and tag):
            raise UserError(f"{where}: the word or its tag is empty. Mend or remove the line.")
        sentence = sentence or Sentence(where, [], [])
        sentence.words.append(word)
        sentence.tags.append(tag)
    if sentence:
        yield sentence


def _places(columns: str) -> tuple[int, int]:
    if not columns:
        return 0, -1
    try:
        word, tag = (int(number) - 1 for number in columns.split(","))
    except ValueError:
        word = tag = -1
    if min(word, tag) < 0 or word == tag:
        raise UserError(
            f'--columns takes the numbers of the word and the tag, such as 2,4, but is "{columns}".'
        )
    return word, tag


def _ragged(where: str, line: str, found: int, width: int) -> UserError:
    if "\r" in line:
        return formats.lone_returns(where)
    expected = f", but the first line has {width}" if found != width else ", which is too few"
    return UserError(
        f"{where}: found {found} column(s){expected}.\nEach line is a word, then its tag, with a "
        "tab "
        "or spaces between them. A blank line ends a sentence."
    )
