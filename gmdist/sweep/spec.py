"""The spec of a sweep: its schema, and reading it from TOML. Nothing heavy is imported to refuse one."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, ValidationError

from gmdist.errors import GmdistError, finite_number, suggest, whole_number
from gmdist.presets import presets
from gmdist.sampling.ensemble import MAX_SAMPLES, MAX_SEED
from gmdist.tables import read_text


def _count(field: str, least: int = 1, most: int = MAX_SAMPLES) -> BeforeValidator:
    return BeforeValidator(lambda value: value if value is None else whole_number(field, value, least, most))


def _positive(field: str, *, allow_zero: bool = False) -> BeforeValidator:
    return BeforeValidator(lambda value: finite_number(field, value, allow_zero=allow_zero))


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Precision(_Table):
    """Add draws to each cell until a statistic is this precise, or the cell's budget is spent."""

    statistic: str = "mmd2"
    relative_error: Annotated[float, _positive("precision.relative_error")]
    max_samples: Annotated[int, _count("precision.max_samples")]
    #: The most draws that one run adds to a cell.
    step: Annotated[int, _count("precision.step")] = MAX_SAMPLES


class Spec(_Table):
    samples: Annotated[int, _count("samples")]
    seed: Annotated[int, _count("seed", 0, MAX_SEED)] = 0
    inputs: Any = [[1.0]]
    by_layer: StrictBool = False
    network: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Any] = Field(default_factory=dict)
    precision: Precision | None = None


_TABLES: dict[tuple[Any, ...], type[_Table]] = {(): Spec, ("precision",): Precision}
SpecSource = str | os.PathLike[str] | Mapping[str, Any]


def load_spec(source: SpecSource) -> tuple[Spec, Path]:
    """The spec, and the path that names it and that its own paths start from."""
    if isinstance(source, Mapping):
        return _validated(source), Path.cwd() / "sweep.toml"
    path = Path(source).expanduser()
    if not path.is_file() and str(source) in presets():
        return load_spec(presets()[str(source)])[0], Path.cwd() / f"{source}.toml"
    if not path.exists():
        raise GmdistError(f"spec: {str(source)!r} is neither a file nor a preset; {suggest(str(source), presets())}")
    try:
        return _validated(tomllib.loads(read_text(path))), path.absolute()
    except tomllib.TOMLDecodeError as error:
        raise GmdistError(f"{path}: is not valid TOML: {error}") from None


def _validated(table: Mapping[str, Any]) -> Spec:
    try:
        return Spec.model_validate(table)
    except ValidationError as failure:
        # A misspelt key is also a missing one, and the misspelling is the cause.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    field = ".".join(map(str, error["loc"]))
    if isinstance(cause := error.get("ctx", {}).get("error"), GmdistError):
        raise cause
    if error["type"] == "extra_forbidden":
        known = _TABLES[error["loc"][:-1]].model_fields
        raise GmdistError(f"{field}: unknown key; {suggest(str(error['loc'][-1]), known)}")
    if error["type"] == "missing":
        raise GmdistError(f"{field}: missing; add it" + " above the first [table]" * (len(error["loc"]) == 1))
    raise GmdistError(f"{field}: {error['msg'].replace('Input should be', 'must be')}, not {error['input']!r:.60}")
