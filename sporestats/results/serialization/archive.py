"""A fit as a file: an uncompressed zip archive that holds one JSON document.

The archive supplies a checksum. Without compression, reading takes memory in proportion to size.
"""

import io
import json
import math
import os
import stat
import threading
import uuid
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from sporestats.core.errors import OptionError, SporestatsError
from sporestats.design.stored import MissingFunction, get_user_functions
from sporestats.results.base import Results
from sporestats.results.equations import LinearResults, PolynomialResults
from sporestats.results.kernel import KernelResults
from sporestats.results.serialization import schema
from sporestats.results.serialization.mapping import Functions, decode_state, encode_state
from sporestats.results.serialization.migration import migrate_format1
from sporestats.results.serialization.validation import check_condition, validate_state
from sporestats.results.state import State

_CLASSES = {cls.kind: cls for cls in (LinearResults, PolynomialResults, KernelResults)}
# pandas calls `warnings.catch_warnings`, which corrupts the filters if two threads overlap in it.
_VALIDATION_LOCK = threading.Lock()


class _NewerFormat(SporestatsError):
    """The file was written by a later release."""


def save_state(state: State, path: str | os.PathLike[str]) -> None:
    design = state.specification.restrict_to(state.columns, named=state.fit.screened)
    record = encode_state(replace(state, specification=design))
    # The conversion gives each number its declared type, so that equal fits give equal bytes.
    record = _convert_document(msgspec.to_builtins(record, enc_hook=lambda value: value.tolist()))
    plain = _quote_nonfinite(msgspec.to_builtins(record))
    document = {"format": schema.FORMAT, "version": schema.VERSION, "state": plain}
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        # A bare ZipInfo has a fixed date.
        archive.writestr(zipfile.ZipInfo("fit.json"), json.dumps(document, separators=(",", ":")))
    # A file that would not load must fail now, while the fit and any earlier file still exist.
    expressions = [source.expression for source in design.inputs if source.expression]
    _read_results(content, {k: v for e in expressions for k, v in get_user_functions(e).items()})
    try:
        _replace_file(Path(path).resolve(), content.getvalue())
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _convert_document(plain: Any) -> schema.State:
    """Validate against the schema. Lax mode reads the strings of `_quote_nonfinite` as floats."""
    return msgspec.convert(plain, schema.State, strict=False)


def _quote_nonfinite(node: Any) -> Any:
    """Replace NaN and the infinities, which JSON lacks, by "nan", "inf" and "-inf"."""
    if isinstance(node, dict):
        return {key: _quote_nonfinite(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return list(map(_quote_nonfinite, node))
    return str(node) if isinstance(node, float) and not math.isfinite(node) else node


def _replace_file(target: Path, content: bytes) -> None:
    """Write atomically. An existing file keeps its mode and, where permitted, its owner."""
    previous = target.stat() if target.exists() else None
    mode = stat.S_IMODE(previous.st_mode) if previous else 0o666
    temporary = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if previous:
                with suppress(OSError, AttributeError):  # Windows has no chown.
                    os.chown(temporary, -1, previous.st_gid)
                    os.chown(temporary, previous.st_uid, -1)
                temporary.chmod(mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], functions: Functions | None = None) -> Results:
    """Read a fit that `save` wrote, without running any code from the file.

    The result predicts and prints as the original did. Whatever needs the training rows, which
    the file does not hold, raises an error.

    Parameters
    ----------
    path : str or path
    functions : dict, optional
        Your own functions that the kept terms call, by the names that the formula gives them.
        Arithmetic, NumPy's mathematical functions and patsy's transforms need no entry.

    Examples
    --------
    >>> import sporestats as ss
    >>> path = getfixture("tmp_path") / "fit.spore"
    >>> runs = ss.load_runtimes().iloc[:60]
    >>> res = ss.lasso("np.log(seconds) ~ .", runs).fit(alpha=0.1)
    >>> res.save(path)
    >>> ss.load(path).predict(runs).equals(res.predict(runs))
    True
    """
    functions = {} if functions is None else functions
    if not (isinstance(functions, Mapping) and all(map(callable, functions.values()))):
        raise OptionError("functions must map names to functions, as in {'double': double}.")
    with Path(path).open("rb") as file:
        try:
            return _read_results(file, functions)
        except (MissingFunction, _NewerFormat):
            raise
        except Exception as error:  # Whatever is wrong with the content, the cause is the file.
            raise SporestatsError(
                f"{os.fspath(path)!r} is damaged, or was not written by `save` "
                f"({str(error)[:400] or type(error).__name__}). Restore it, or save the fit again."
            ) from error


def _read_results(file: BinaryIO, functions: Functions) -> Results:
    with zipfile.ZipFile(file) as archive:
        is_compressed = any(entry.compress_type for entry in archive.infolist())
        check_condition(not is_compressed, "the archive is compressed")
        document = json.loads(archive.read("fit.json"))
        check_condition(document["format"] == schema.FORMAT, "the format is unknown")
        version = document["version"]
        check_condition(type(version) is int and version > 0, "the version is invalid")
        if version > schema.VERSION:
            raise _NewerFormat(
                f"The file has format version {version}, which is newer than this release of "
                f"sporestats reads ({schema.VERSION}). Upgrade sporestats."
            )
        if version == 1:
            document["state"] = migrate_format1(document["state"], archive.read("arrays.bin"))
    state = decode_state(_convert_document(document["state"]), functions)
    results = _CLASSES[state.kind].from_state(state)
    # Figures that contradict each other should fail here, and not on some later use.
    with _VALIDATION_LOCK, np.errstate(all="ignore"):
        validate_state(state)
        results.summary(), results.tuning, results.history
    return results
