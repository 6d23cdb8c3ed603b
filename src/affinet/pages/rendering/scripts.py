"""Writing systems by their ISO 15924 codes, and meaningless text in each."""

import re
import unicodedata
from functools import cache
from pathlib import Path
from random import Random

from affinet._extras import require
from affinet.pages.judge import UNKNOWN_SCRIPT, VERTICAL

LATIN = "Latn"
# Listed, since a folder of fonts may as well be called "Sans" or "Bold".
_SCRIPTS = """Adlm Arab Armn Bali Beng Cans Cham Cher Copt Cyrl Deva Ethi Geor Glag Grek Gujr Guru
Hani Hebr Java Jpan Khmr Knda Kore Lana Laoo Latn Mlym Mong Mtei Mymr Newa Nkoo Olck Orya Sinh Syrc
Taml Telu Tfng Thaa Thai Tibt Vaii Yiii"""
SCRIPTS = frozenset(_SCRIPTS.split())
# Each has square characters that may be set in columns; and the codes of its commonest ones.
SQUARE = {
    "Hani": [("gb2312", 0xB0, 0xD6), ("big5", 0xA4, 0xC5)],
    "Jpan": [("euc_jp", 0xB0, 0xCE)],
    "Kore": [("euc_kr", 0xB0, 0xC8)],
}
UNSPACED = frozenset({"Hani", "Jpan", "Thai", "Laoo", "Khmr", "Mymr"})
# These need no shaping, so they are set letter by letter, which is quicker.
UNSHAPED = frozenset({LATIN, "Cyrl", "Grek", "Armn", "Geor", "Ethi", *SQUARE})
_ALSO = {"Hani": ("Hans", "Hant"), "Jpan": ("Hira", "Kana")}
_FOLDER = re.compile(rf"[A-Z][a-z]{{3}}({VERTICAL})?")
_LONGEST_WORD = 6  # Clusters, in scripts that have no spaces.


def script_of(path: Path, root: Path) -> tuple[str, bool]:
    """The script that a file's nearest folder under ``root`` is named for, or an empty name.

    With it comes whether that folder lies in one named ``unknown``, where any code will do.
    """
    names = path.relative_to(root).parent.parts
    for outer, name in reversed(list(zip(("", *names), names, strict=False))):
        if _FOLDER.fullmatch(name) and (name[:4] in SCRIPTS or outer == UNKNOWN_SCRIPT):
            return name, outer == UNKNOWN_SCRIPT
    return "", False


@cache
def _samples() -> dict[str, list[str]]:
    """For each script, a text in each of its languages."""
    texts: dict[str, list[str]] = {}
    for _, language in sorted(require("gflanguages", "text").LoadLanguages().items()):
        text = " ".join(value for _, value in language.sample_text.ListFields())
        # Languages with millions of readers stand for the script, where it has any.
        if len(text) > 400 and (language.script != LATIN or language.population > 3e6):
            texts.setdefault(language.script, []).extend(
                [text] * (5 if language.population > 3e6 else 1)
            )
    return texts


def _clusters(word: str) -> list[str]:
    """Letters, each with its marks and with the consonants that a virama joins to it."""
    clusters: list[str] = []
    for letter in word:
        is_mark = unicodedata.category(letter)[0] in "MC"
        if clusters and (is_mark or unicodedata.combining(clusters[-1][-1]) == 9):
            clusters[-1] += letter
        else:
            clusters.append(letter)
    return clusters


@cache
def _words(text: str, unspaced: bool) -> list[list[str]]:
    words = map(_clusters, text.split())
    longest = _LONGEST_WORD if unspaced else 2 * _LONGEST_WORD
    return [word[at : at + longest] for word in words for at in range(0, len(word), longest)]


def scripts_with_texts() -> set[str]:
    return set(_samples())


def texts_in(script: str) -> list[str]:
    return [text for code in (script, *_ALSO.get(script, ())) for text in _samples().get(code, [])]


class Vocabulary:
    """Words of one language in a script. The samples are short, so words are also spliced."""

    def __init__(self, script: str, rng: Random) -> None:
        self.script = script
        self._words = _words(rng.choice(texts_in(script)), script in UNSPACED)
        self._code = rng.choice(SQUARE[script]) if script in SQUARE else None

    def word(self, rng: Random) -> str:
        clusters = rng.choice(self._words)
        if rng.random() < 0.4:
            other = rng.choice(self._words)
            clusters = clusters[: (len(clusters) + 1) // 2] + other[len(other) // 2 :]
        if self._code is not None:
            codec, first, last = self._code
            share = 0.5 if self.script == "Hani" else 0.2
            clusters = [
                bytes([rng.randint(first, last), rng.randint(0xA1, 0xFE)]).decode(codec)
                if rng.random() < share
                else cluster
                for cluster in clusters
            ]
        return "".join(clusters)
