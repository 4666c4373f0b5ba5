"""Checks that a text column is a factor, and not numbers, dates, identifiers or misspellings."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from sporestats.core.errors import SporestatsError, format_list

# Prior: up to this many numbers, or values that occur once, are usual among a factor's levels.
_MAX_INCIDENTAL_COUNT = 5
# Prior: inconsistent letter case in up to this share of a level's rows is a data entry error.
_MAX_MISSPELLED_SHARE = 0.1

NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.I | re.A)
_DIGITS = r"(\d+|\d{1,3}([.,'’\s]\d{3})+|(?=,\d))([.,]\d*)?"
_LOCALE_NUMBER = re.compile(rf"[+−-]?{_DIGITS}([eE][+-]?\d+)?")
_QUANTITY = re.compile(rf"\W*{_DIGITS}(\W*|\s[^\W\d]{{1,5}})")
_MISSING_MARKER = re.compile(r"\W+|#.*[!?]|\W?(n\W?a|nan|null|missing)\W?", re.I)
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d{4}|\d\d?/\d\d?/\d\d|\d\d?:\d\d:\d\d"
    r"|[0-2]\d\.[0-5]\d\.[0-5]\d"
    r"|\d\d?[- ][A-Z][a-z]{2}[- ]\d{2,4}|[A-Z][a-z]{2,8}\.? \d\d?, \d{4})([ T].*)?"
)


def normalize_text(text: str) -> str:
    """Remove differences that do not show in print: spacing and the encoding of accents."""
    return " ".join(unicodedata.normalize("NFC", re.sub("[\0\u200b\ufeff]", "", text)).split())


def describe_text_numbers(name: str, texts: Sequence[str]) -> str:
    """Return the error for distinct `texts` that are numbers read as text, or "" for labels."""
    if not (invalid := [text for text in texts if not NUMBER.fullmatch(text)]):
        if padded := [text for text in texts if re.fullmatch(r"0\d+", text)]:
            return _describe_numbers(name, padded[0], "Convert it with pd.to_numeric.")
        return ""
    numbers = [text for text in texts if NUMBER.fullmatch(text) or _LOCALE_NUMBER.fullmatch(text)]
    others = {text for text in texts if not _MISSING_MARKER.fullmatch(text)}.difference(numbers)
    quantity_count = sum(map(bool, map(_QUANTITY.fullmatch, others)))
    # A few whole numbers beside a word, such as 2, 4 and "more", are levels. So are a few doses.
    is_measured = len(numbers) + quantity_count / 2 > _MAX_INCIDENTAL_COUNT
    is_measured |= not all(text.lstrip("+-").isdecimal() for text in numbers)
    is_mostly_numeric = len(numbers) + quantity_count >= len(others) - quantity_count
    if (numbers and not others) or (is_measured and is_mostly_numeric):
        advice = "Set na_values=, decimal=',', thousands=' ' or converters= in read_csv to match."
        return _describe_numbers(name, invalid[0], advice)
    return ""


def _describe_numbers(name: str, example: str, advice: str) -> str:
    return (
        f"Column {name!r} holds numbers as text, because of values such as {example!r}. {advice} "
        f"If its values are labels, write C({_quote_name(name)})."
    )


def describe_dates(name: str, example: Any) -> str:
    if isinstance(example, timedelta):
        return f"Column {name!r} holds durations. Use data[{name!r}].dt.total_seconds()."
    return (
        f"Column {name!r} holds dates or times, such as {str(example)!r}. Leave it out with "
        f"`. - {_quote_name(name)}`, pass order_by={name!r}, or convert it to numbers."
    )


def check_implicit_factor(name: str, counts: Mapping[str, int]) -> None:
    """Refuse dates and identifiers under `.`, given the observations of each level."""
    if dates := list(filter(_DATE.fullmatch, counts))[len(counts) // 2 :]:
        raise SporestatsError(describe_dates(name, dates[0]))
    total = sum(counts.values())
    if 2 * len(counts) > total and list(counts.values()).count(1) >= _MAX_INCIDENTAL_COUNT:
        raise SporestatsError(
            f"Column {name!r} looks like an identifier: {len(counts):,} different values, such as "
            f"{next(iter(counts))!r}, in {total:,} rows. Leave it out with "
            f"`. - {_quote_name(name)}` or data.set_index({name!r}), or pass groups={name!r}."
        )


def check_level_variants(name: str, counts: Mapping[str, int]) -> list[str]:
    """Refuse levels that print alike, or are a rare case variant. Return notes on the others."""
    variants: dict[str, Counter[str]] = defaultdict(Counter)
    for level, count in counts.items():
        variants[normalize_text(level).casefold()][level] = count
    notes = []
    for spellings in (spellings for spellings in variants.values() if len(spellings) > 1):
        levels, total = [level for level, _ in spellings.most_common()], spellings.total()
        is_invisible = len(set(map(normalize_text, levels))) < len(levels)
        is_rare = total - spellings[levels[0]] <= max(1, _MAX_MISSPELLED_SHARE * total)
        shown = format_list(levels, show=ascii if is_invisible else repr)
        cause = "spacing or the encoding of accents" if is_invisible else "letter case"
        notes.append(f"Column {name!r} has the levels {shown}, which differ only in {cause}.")
        if is_invisible or is_rare:
            advice = f"Merge them in the data or, if they do differ, write C({_quote_name(name)})."
            raise SporestatsError(f"{notes[-1]} {advice}")
    return notes[:1]


def _quote_name(name: str) -> str:
    return name if name.isidentifier() and name.isascii() else f"Q({name!r})"
