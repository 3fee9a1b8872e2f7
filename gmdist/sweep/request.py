"""A checked request for a sweep: everything that can be refused before a store or a cluster is touched."""

import re
from dataclasses import dataclass
from pathlib import Path

from gmdist.errors import GmdistError, suggest
from gmdist.imports import search_in
from gmdist.sweep.experiment import Experiment, Needs
from gmdist.sweep.grid import points
from gmdist.sweep.prior import PriorExperiment
from gmdist.sweep.spec import Spec, SpecSource, load_spec

_DIMENSIONS = ("sample", "input", "input2", "layer", "unit", "bin", "bin_width")


@dataclass(frozen=True)
class Request:
    spec: Spec
    experiment: Experiment
    #: Of each cell of the spec's own grid, in C order.
    needs: list[Needs]
    #: An absolute path, or a URL.
    location: str
    #: The spec's folder, where its own modules may be.
    folder: str


def locate(store: str | Path) -> str:
    text = str(store)
    if "://" not in text:
        return str(Path(text).expanduser().absolute())
    if not re.fullmatch(r"s3://[\w.-]+(/[^?#@]*)?", text):
        # The text is not repeated, since it may hold a credential.
        raise GmdistError("store: a URL must be s3://BUCKET/PATH; give credentials in the AWS_* environment variables")
    return text.rstrip("/")


def _experiment(spec: Spec, folder: Path) -> Experiment:
    search_in(str(folder))
    if spec.inference is not None:
        from gmdist.sweep.inference import InferenceExperiment

        return InferenceExperiment(spec, spec.inference, folder)
    if spec.model is not None:
        from gmdist.sweep.modules import ModuleExperiment

        return ModuleExperiment(spec, folder)
    return PriorExperiment(spec, folder)


def make_request(source: SpecSource, store: str | Path | None = None) -> Request:
    spec, path = load_spec(source)
    experiment = _experiment(spec, path.parent)
    for name in experiment.axes:
        if name in experiment.reserved or name in _DIMENSIONS:
            raise GmdistError(f"grid.{name}: the results use this name; give the axis another")
    if (precision := spec.precision) is not None:
        if precision.statistic not in experiment.estimates:
            fix = suggest(precision.statistic, experiment.estimates)
            raise GmdistError(f"precision.statistic: {precision.statistic!r} is unknown; {fix}")
        if precision.max_samples < spec.samples:
            raise GmdistError(f"precision.max_samples: must be at least samples, {spec.samples:,}")
    needs = [experiment.cell(point).needs for point in points(experiment.axes)]
    return Request(
        spec, experiment, needs, locate(Path("runs", f"{path.stem}.zarr") if store is None else store), str(path.parent)
    )


def report_folder(location: str) -> Path:
    """Beside a local store; under runs/ for one in a bucket."""
    path = Path("runs", location.rpartition("/")[2]).absolute() if "://" in location else Path(location)
    return path.with_name(f"{path.name.removesuffix('.zarr')}-report")
