"""Job files: a model, the recipes to try on it, the data, and the budget. docs/ci.md describes the keys."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from quantkit.base.documents import read_toml
from quantkit.base.errors import InputError, brief, check_choice, check_keys, suggestion
from quantkit.base.paths import user_path
from quantkit.data import DATA_KEYS, DataOptions
from quantkit.data.tasks.options import DEFAULT_TASK, TASK_KEYS, TaskOptions
from quantkit.evaluation.gate import Requirement, parse_requirements, parse_tolerance
from quantkit.quant import Scheme
from quantkit.quant.presets import PRESETS, TARGETS
from quantkit.quant.recipe import Recipe, resolve_recipe
from quantkit.quant.settings import SETTING_KEYS
from quantkit.workflows.evaluate import known_names
from quantkit.workflows.options import LoadOptions

TomlTable = dict[str, Any]
Options = TypeVar("Options")

_VARIANT_KEYS = ("name", "preset", "scheme", "format", "recipe", "require", "baseline", "tolerance")
_MODEL_KEYS = ("model", "revision", "config", "architecture", "adapter")
_KEYS = (*_MODEL_KEYS, *_VARIANT_KEYS, *DATA_KEYS, *TASK_KEYS, "presets", "variants", "calibrate")
_DATA_SET_KEYS = ("name", *DATA_KEYS, *TASK_KEYS, "require", "baseline", "tolerance")
_COUNT_KEYS = ("limit", "window", "min_context", "shots", "max_new_tokens", "candidates")
_MAX_ERRORS_SHOWN = 10


@dataclass(frozen=True)
class JobRun:
    """One variant of a job, on one data set. Paths are absolute, and a model or config that is a string is a hub id."""

    name: str
    job: str
    file: Path
    model: str | Path
    loading: LoadOptions
    recipe: Recipe
    calibrate: DataOptions
    data: DataOptions
    require: tuple[Requirement, ...]
    baseline: Path | None
    tolerance: float | None = None
    format: str | None = None  # the model is exported in it, and the export is measured
    task: TaskOptions = DEFAULT_TASK
    previous: str | None = None  # the folder's name for the same variant on the data set before, which has its model
    is_last: bool = True  # of the variant's runs

    @property
    def slug(self) -> str:
        """The run's name, made safe for a folder on any file system."""
        if re.fullmatch(r"\w[\w.+-]{0,59}", self.name) and not self.name.lower().endswith(
            (".", ".safetensors", ".json")
        ):
            return self.name
        digest = xxhash.xxh32_hexdigest(self.name.encode("utf-8", "backslashreplace"))
        return re.sub(r"\W+", "_", self.name)[:40] + "-" + digest


def read_jobs(paths: str | Path | Iterable[str | Path]) -> list[JobRun]:
    """Read job files, or folders of them. If any is invalid, all are refused, with every error named."""
    runs: list[JobRun] = []
    errors: dict[Path, str] = {}
    recipes: set[Path] = set()
    for file in _job_files([paths] if isinstance(paths, str | os.PathLike) else paths):
        try:
            runs += _runs(file, recipes)
        except InputError as error:
            errors[file] = (
                str(error) if str(error).startswith(f"{file}: ") else f"{file}: {error}".replace(": Options: ", ": ", 1)
            )
    # A recipe file in a folder of jobs is not itself a job.
    messages = [message for file, message in errors.items() if file.resolve() not in recipes]
    owners: dict[str, JobRun] = {}
    for run in runs:
        if (other := owners.setdefault(run.slug.casefold(), run)) is not run:
            messages.append(f"{run.file}: {brief(run.name)} is a name in {other.file} too. Give one another `name`.")
    if messages or not runs:
        more = [f"And {len(messages) - _MAX_ERRORS_SHOWN} more."] * (len(messages) > _MAX_ERRORS_SHOWN)
        raise InputError(
            " ".join([*messages[:_MAX_ERRORS_SHOWN], *more] or errors.values()) or "No job file was given."
        )
    return runs


def _job_files(paths: Iterable[str | Path]) -> list[Path]:
    files = []
    for path in map(user_path, paths):
        found = [path]
        if path.is_dir():
            found = sorted(p for p in path.iterdir() if p.suffix.lower() == ".toml" and not p.name.startswith("."))
            if not found:
                raise InputError(f"{path}: holds no .toml job file.")
        elif not path.exists():
            nearest = suggestion(path.name, [p.name for p in path.parent.glob("*")])
            raise InputError(f"{path}: no such job file or folder.{nearest}")
        files += found
    return list({file.resolve(): file for file in files}.values())


def _runs(file: Path, recipes: set[Path]) -> Iterator[JobRun]:
    """The runs of one job file. The recipe files that it names are added to `recipes`."""
    document, folder = read_toml(file), file.parent.resolve()
    recipes.update(path.resolve() for path in _named_recipes(document, folder))
    job = _table(document, _KEYS, str(file))
    if "model" not in job:
        raise InputError('has no model. Add a line such as model = "org/name", or a path.')
    name = _text(job, "name") or file.stem
    shared: TomlTable = {
        "job": name,
        "file": file,
        "model": _path_or_hub_id(folder, job, "model"),
        "loading": LoadOptions(
            _text(job, "revision"),
            _path_or_hub_id(folder, job, "config"),
            _code(folder, job, "architecture"),
            _path_or_hub_id(folder, job, "adapter"),
        ),
        "calibrate": _data_options(folder, _table(job.get("calibrate", {}), DATA_KEYS, "[calibrate]")),
    }
    data_sets = _data_sets(job)
    for variant in _variants(job):
        chosen = {key: job[key] for key in _VARIANT_KEYS if key in job and key not in ("name", "require")} | variant
        given, preset = chosen.get("recipe"), _text(chosen, "preset")
        source = given if isinstance(given, dict) else _path(folder, chosen, "recipe")
        if isinstance(given, str) and given in PRESETS and not os.path.exists(str(source)):  # noqa: PTH110
            raise InputError(f'recipe names a file, and {given} is a preset. Write preset = "{given}".')
        if format := (_text(chosen, "format") or "").lower() or None:
            check_choice("format", format, TARGETS)
        recipe = resolve_recipe(preset and preset.lower(), source, target=format, scheme=_text(chosen, "scheme"))
        label = _text(variant, "name") or _label(recipe, source if "recipe" in variant else None)
        stem, previous = f"{name}-{label}" if "variants" in job or "presets" in job else name, None
        for number, (suffix, data_set) in enumerate(data_sets.items(), 1):
            own = chosen | data_set | variant
            task = _task_options(folder, job | data_set)
            required = (
                parse_requirements(part.get("require", ()), known_names(task)) for part in (job, variant, data_set)
            )
            run = JobRun(
                name=stem + suffix,
                recipe=recipe,
                data=_data_options(folder, job | data_set),
                require=tuple(chain.from_iterable(required)),
                baseline=_path(folder, own, "baseline"),
                tolerance=parse_tolerance(own.get("tolerance")),
                format=format,
                task=task,
                previous=previous,
                is_last=number == len(data_sets),
                **shared,
            )
            previous = run.slug
            yield run


def _data_sets(job: TomlTable) -> dict[str, TomlTable]:
    """The keys of each data set, by what it adds to a run's name. `data` is a path, or a list of paths or tables."""
    if not isinstance(listed := job.get("data"), list):
        return {"": {}}
    found: dict[str, TomlTable] = {}
    for number, item in enumerate(listed, 1):
        table = _table({"data": item} if isinstance(item, str) else item, _DATA_SET_KEYS, f"data set {number}")
        table = {"data": None} | table
        name = _text(table, "name") or Path((_text(table, "data") or "built-in").replace("\\", "/")).stem
        if found.setdefault(f"-{name}", table) is not table:
            raise InputError(f"has two data sets named {brief(name)}. Give each a [[data]] table with a `name`.")
    if not found or ("baseline" in job and len(found) > 1):
        raise InputError(
            "a list of data sets needs at least one, and a baseline goes in the [[data]] table that it is for."
        )
    return found


def _code(folder: Path, job: TomlTable, key: str) -> str | None:
    """A user's function, with the path of its file if that is beside the job. Otherwise as the flag takes it."""
    given = _text(job, key)
    place, _, name = (given or "").rpartition(":")
    return f"{folder / place}:{name}" if place.endswith(".py") and os.path.isfile(folder / place) else given  # noqa: PTH113


def _named_recipes(document: TomlTable, folder: Path) -> Iterator[Path]:
    variants = document.get("variants")
    for table in (document, *(variants if isinstance(variants, list) else ())):
        for key in table if isinstance(table, dict) else ():
            if key.lower() == "recipe" and isinstance(table[key], str) and (path := _path(folder, table, key)):
                yield path


def _label(recipe: Recipe, source: object) -> str:
    if isinstance(source, Path):
        return source.stem
    if recipe.scheme:
        return f"{recipe.preset}-{recipe.scheme}"
    number_format = recipe.defaults.scheme.format
    return recipe.preset + ("" if number_format is Scheme().format else f"-{number_format.name}")


def _variants(job: TomlTable) -> list[TomlTable]:
    if "presets" in job and ("variants" in job or "preset" in job):
        raise InputError("presets cannot stand beside preset or [[variants]]. Keep one of them.")
    if isinstance(job.get("preset"), list):
        raise InputError("preset takes one name. To compare several, write presets.")
    listed = job.get("variants", job.get("presets", [{}]))
    listed = [listed] if isinstance(listed, str) else listed
    if not isinstance(listed, list) or not listed:
        raise InputError('lists no recipes. Write presets = ["plain", "fast"], or start each with a line [[variants]].')
    if "presets" in job:
        return [{"preset": preset} for preset in listed]
    return [_table(table, _VARIANT_KEYS, f"variant {number}") for number, table in enumerate(listed, 1)]


def _table(given: object, known: tuple[str, ...], where: str) -> TomlTable:
    """A TOML table with its keys checked, and normalized to lower case with underscores."""
    if not isinstance(given, Mapping):
        raise InputError(f"{where}: must be a table of keys, not {brief(given)}.")
    table: TomlTable = {}
    for written, value in given.items():
        key = re.sub(r"[- ]", "_", written.strip().lower())
        if key in table:
            raise InputError(f"{where}: has the key {key!r} twice.")
        if key not in known and key in _KEYS:
            raise InputError(f"{where}: {key!r} is a key of the whole job. Move it above the first line in brackets.")
        if key not in known and key in (*SETTING_KEYS, "own_text", "exclude", "rules", "target"):
            other = " For calibration data, add a [calibrate] table." * (key == "calibration")
            raise InputError(f"{where}: {key!r} is a key of a recipe. Write recipe = {{ {key} = ... }}.{other}")
        table[key] = value
    check_keys(where, table, known)
    return table


def _text(table: TomlTable, key: str) -> str | None:
    value = table.get(key)
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise InputError(f"{key} must be text in quotes, not {brief(value)}.")
    return value and value.strip()


def _path(folder: Path, table: TomlTable, key: str) -> Path | None:
    if (name := _text(table, key)) is None:
        return None
    if re.search(r"[\x00-\x1f]", name):
        raise InputError(f"{key}: {brief(name)} holds a control character. Write paths with / in place of \\.")
    as_written = folder / os.path.expanduser(name)  # noqa: PTH111 - unlike Path's, it takes any string
    return as_written if os.path.exists(as_written) else Path(str(as_written).replace("\\", "/"))  # noqa: PTH110


def _path_or_hub_id(folder: Path, table: TomlTable, key: str) -> str | Path | None:
    """A path relative to the job file, or else a hub id. It is never relative to the current folder."""
    name, path = _text(table, key), _path(folder, table, key)
    if name is None or path is None:
        return None
    local = any(map(os.path.exists, (path, Path(name), path.parent if "/" in name else path)))
    return (
        name if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not (local or name.endswith(".safetensors")) else path
    )


def _data_options(folder: Path, table: TomlTable) -> DataOptions:
    return _options(
        DataOptions, DATA_KEYS, table | {"data": _path(folder, table, "data"), "labels": _labels(folder, table)}
    )


def _task_options(folder: Path, table: TomlTable) -> TaskOptions:
    paths = {"shots_data": _path(folder, table, "shots_data"), "metric": _code(folder, table, "metric")}
    return _options(TaskOptions, TASK_KEYS, table | paths)


def _options(kind: Callable[..., Options], keys: Iterable[str], table: TomlTable) -> Options:
    options = {key: table[key] for key in keys if key in table}
    for key in _COUNT_KEYS:
        if whole := re.fullmatch(r"\s*([0-9]{1,18})(\.0)?\s*", str(options.get(key))):
            options[key] = int(whole[1])
    try:
        return kind(**options)
    except InputError as error:  # its message names the flag, and a job has a key
        raise InputError(re.sub(r"^--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), str(error))) from None


def _labels(folder: Path, table: TomlTable) -> str | Path | None:
    """A job's labels in a form that `--labels` takes: a file, a list with commas, or pairs such as pos=POSITIVE."""
    given = table.get("labels")
    if isinstance(given, list | dict):
        return ",".join(f"{item}={given[item]}" if isinstance(given, dict) else str(item) for item in given)
    file = _path(folder, table, "labels")
    return given if file and re.search("[,=]", str(given)) and not os.path.exists(file) else file  # noqa: PTH110
