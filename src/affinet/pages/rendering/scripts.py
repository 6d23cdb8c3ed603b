"""Generates meaningless text in each writing system. Scripts go by their ISO 15924 codes.

Latin text has the letter statistics of English and other European languages.
"""

import re
import unicodedata
from functools import cache
from pathlib import Path
from random import Random

from affinet._extras import require
from affinet.pages.judge import UNKNOWN_SCRIPT, VERTICAL

_SMALL = """the of and to a in is that for it as with was on be by at this from or are not an but
they which have had we you he she his her their all were been has will would there if can more
when who so no my our your may than then these some into only other its any after also upon"""
_LARGE = """account address agreement amount answer apply approved autumn balance because before
between board bridge brought building business called carefully change chapter children city
coffee committee company complete condition copy country customer daily delivery department
described design different during early effect eight energy enough equal evening every example
experience family field figure first five following form found four garden general given good
government great group growth half harbour having heavy high history house however important
include increase information interest invoice island item journey judge just keep kitchen known
language large later letter light likely little local long machine made major making many market
meeting member method might milk model money month morning mountain much name nature necessary
never next night number object office often open order page paper particular payment people
perhaps period place plan please point policy possible power present price problem process
product project property public purpose quality quantity question quickly quite rather receipt
record region report required result return right river road said sample school second section
service several shall should signature simple size small special square state still street study
subject summer supply surface system table taken tax thank thing thought three through time today
together total toward type under unit until usually value very village voice water week weight
where while whole window without woman word work world write year yellow young zero"""
SMALL_WORDS, LARGE_WORDS = _SMALL.split(), _LARGE.split()
_ONSETS = "b c d d f g h j k l l m m n n p p r r s s t t v w z ch sch st tr pr gr qu"
_VOWELS = "a a a a e e e e e i i i o o o u u ei ie ou au y é è ä ö ü á í ó å ã"
_CODAS = "n n r r s s t l m ng nt ch ck z ç"
_SYLLABLE = (_ONSETS.split() + [""] * 4, _VOWELS.split(), _CODAS.split() + [""] * 14)


def _invented(rng: Random) -> str:
    syllables = rng.choice((1, 1, 2, 2, 3, 4))
    return "".join(rng.choice(part) for _ in range(syllables) for part in _SYLLABLE)


def number(rng: Random, kind: int | None = None) -> str:
    """Return a price, count, date, time or code. Numbers of one ``kind`` share a format."""
    n = rng.randrange
    whole = n(10 ** rng.choice((1, 2, 2, 3, 4)))
    forms = (
        f"{whole}.{n(100):02}",
        f"{whole},{n(100):02}",
        f"{rng.choice('$$£-')}{whole:,}.{n(100):02}",
        f"{whole}",
        f"{n(10**7):,}",
        f"{n(10)}.{n(10**4):04}",
        f"{n(1, 29):02}/{n(1, 13):02}/{n(1900, 2040)}",
        f"{n(24):02}:{n(60):02}",
        f"{n(100)}.{n(10)}%",
        f"{n(10**9):09}",
        f"{chr(65 + n(26))}{chr(65 + n(26))}-{n(10**5)}",
    )
    return rng.choice(forms) if kind is None else forms[kind % len(forms)]


def label(rng: Random, most: int = 3) -> str:
    """Return a few words, as in a heading or a table cell."""
    words = [
        rng.choice(LARGE_WORDS) if rng.random() < 0.7 else _invented(rng)
        for _ in range(rng.randint(1, most))
    ]
    return " ".join(words).title() if rng.random() < 0.5 else " ".join(words).capitalize()


def sentence(rng: Random, english: bool = True) -> list[str]:
    words = []
    for _ in range(rng.randint(4, 20)):
        draw = rng.random()
        word = rng.choice(SMALL_WORDS if draw < 0.45 else LARGE_WORDS)
        word = number(rng) if draw > 0.975 else word if english else _invented(rng)
        word = word.capitalize() if rng.random() < 0.06 else word
        forms = ("{}", "{},", "{};", "({})", '"{}"', "{}'s")
        words.append(rng.choices(forms, (88, 8, 1, 1, 1, 1))[0].format(word))
    words[0] = words[0].capitalize()
    words[-1] = words[-1].rstrip(",;") + rng.choice(".......?:")
    return words


LATIN = "Latn"
# The codes are listed because a font folder may have a similar name, such as "Sans" or "Bold".
_SCRIPTS = """Adlm Arab Armn Bali Beng Cans Cham Cher Copt Cyrl Deva Ethi Geor Glag Grek Gujr Guru
Hani Hebr Java Jpan Khmr Knda Kore Lana Laoo Latn Mlym Mong Mtei Mymr Newa Nkoo Olck Orya Sinh Syrc
Taml Telu Tfng Thaa Thai Tibt Vaii Yiii"""
SCRIPTS = frozenset(_SCRIPTS.split())
# These scripts have square characters and may be set in columns. The values give the encodings and
# lead bytes of their commonest characters.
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
_LONGEST_WORD = 6  # This counts clusters, in scripts that have no spaces.


def script_of(path: Path, root: Path) -> tuple[str, bool]:
    """Return the script that names a file's nearest folder under ``root``, or an empty string.

    The second value says whether that folder is inside one named ``unknown``, where any code is
    accepted.
    """
    names = path.relative_to(root).parent.parts
    for outer, name in reversed(list(zip(("", *names), names, strict=False))):
        if _FOLDER.fullmatch(name) and (name[:4] in SCRIPTS or outer == UNKNOWN_SCRIPT):
            return name, outer == UNKNOWN_SCRIPT
    return "", False


@cache
def _samples() -> dict[str, list[str]]:
    """Return a sample text in each language, grouped by script."""
    texts: dict[str, list[str]] = {}
    for _, language in sorted(require("gflanguages", "text").LoadLanguages().items()):
        text = " ".join(value for _, value in language.sample_text.ListFields())
        # Languages with millions of readers get more weight, and Latin uses only those.
        if len(text) > 400 and (language.script != LATIN or language.population > 3e6):
            texts.setdefault(language.script, []).extend(
                [text] * (5 if language.population > 3e6 else 1)
            )
    return texts


def _clusters(word: str) -> list[str]:
    """Split a word into letters, each with its marks and the consonants that a virama joins."""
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
