"""Fetching a model from the Hugging Face Hub into its cache: safetensors, ONNX, GGUF and text files only."""

from __future__ import annotations

import contextlib
import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from quantkit.base.errors import InputError, QuantkitError, is_full_disk, warn
from quantkit.checkpoint import sidecars

_SIDECARS = [*sidecars.PATTERNS, "adapter_config.json", "quantize_config.json", "quantkit.json"]
_ESSENTIAL = ["config.json", "modules.json", "tokenizer.json"]  # a cache that lacks one of these is another model
_USUAL_WEIGHTS = [
    f"{stem}{ending}"
    for stem in ("model", "quantized")
    for ending in (".safetensors", ".safetensors.index.json", "-*-of-*.safetensors")
]
_ANY_WEIGHTS = ["*.safetensors", "*.safetensors.index.json"]
USUAL_ONNX = ("model.onnx", "onnx/model.onnx")  # read where there are no safetensors


def download(repository: str, revision: str | None, weights: bool) -> Path:
    """Download `org/name` or `org/name/path`, and return its path in the snapshot folder, named after the commit."""
    parts = repository.split("/")
    file = parts.pop() if parts[2:] and repository.endswith((".safetensors", ".json", ".onnx", ".gguf")) else ""
    if file.endswith(".onnx") and parts[2:][-1:] == ["onnx"]:  # its config is one folder up
        file = f"{parts.pop()}/{file}"
    source = _HubRepository("/".join(parts[:2]), "".join(f"{part}/" for part in parts[2:]), revision)
    try:
        return source.fetch_model(file, weights)
    except QuantkitError:
        raise
    except Exception as error:  # its HTTP client's own errors share no base class with it
        raise _download_error(repository, revision, error) from error


@dataclass(frozen=True)
class _HubRepository:
    repository: str
    prefix: str  # a subfolder with its final slash, or nothing
    revision: str | None

    def fetch_model(self, file: str, weights: bool) -> Path:
        wanted = [file, file.replace(".safetensors.index.json", "-*-of-*.safetensors")] if file else _USUAL_WEIGHTS
        wanted = _with_external_data(file) if file.endswith(".onnx") else wanted
        wanted = [file.replace("-00001-of-", "-?????-of-")] if file.endswith(".gguf") else wanted
        snapshot = self._fetch([*_ESSENTIAL, *wanted * weights], optional=_SIDECARS)
        # The other files are asked for by commit, as a branch may move between two requests.
        folder, pinned = snapshot / self.prefix, replace(self, revision=snapshot.name)
        if modules := [glob.escape(place.relative_to(folder).as_posix()) for place in sidecars.module_folders(folder)]:
            pinned._fetch([f"{module}/{name}" for module in modules for name in sidecars.MODULE_FILES])
        if weights and not file and not any(folder.glob("*.safetensors")):
            pinned._fetch([*_ESSENTIAL, *_ANY_WEIGHTS], ignored=["*/*"])
        if weights and not file and not any(folder.glob("*.safetensors")):
            pinned._fetch([*_ESSENTIAL, *(pattern for name in USUAL_ONNX for pattern in _with_external_data(name))])
        if weights and not sidecars.matching(folder, [file] if file else ["*.safetensors", *USUAL_ONNX]):
            raise InputError(f"{self.repository}/{self.prefix}{file}".rstrip("/") + f": {self._why_no_weights(file)}")
        return folder / file

    def _fetch(self, needed: Sequence[str], optional: Sequence[str] = (), ignored: Sequence[str] = ()) -> Path:
        """Download the files. If the hub fails, fall back to a cached snapshot that has the `needed` ones."""
        from huggingface_hub import errors

        try:
            return self._snapshot([*needed, *optional], ignored)
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            with contextlib.suppress(errors.LocalEntryNotFoundError):
                snapshot = self._snapshot(needed, ignored, cached=True)
                if optional and sidecars.matching(snapshot / self.prefix, needed):
                    missing = re.search(r"are missing \((.*?)\)", str(error))
                    warn(
                        f"{self.repository}: the hub did not give every file, so its cached copy is used"
                        f"{f' without {missing[1]}' if missing else ', which may lack some small files'}."
                    )
                    return snapshot
            raise

    def _snapshot(self, patterns: Sequence[str], ignored: Sequence[str], cached: bool = False) -> Path:
        from huggingface_hub import snapshot_download

        snapshot = snapshot_download(
            self.repository,
            revision=self.revision,
            allow_patterns=[self.prefix + pattern for pattern in dict.fromkeys(patterns)],
            ignore_patterns=[self.prefix + pattern for pattern in ignored] or None,
            local_files_only=cached,
        )
        return Path(snapshot)

    def _why_no_weights(self, file: str) -> str:
        from huggingface_hub import list_repo_files

        every = sorted(list_repo_files(self.repository, revision=self.revision))
        here = [name for name in every if name.startswith(self.prefix + file)]
        if not here and (self.prefix or file):
            return f"{self.repository} has no such file or folder on the hub."
        if folders := sorted({str(PurePosixPath(name).parent) for name in here if name.endswith(".safetensors")}):
            named = ", ".join(f"{self.repository}/{folder}" for folder in folders[:4])
            return f"its safetensors weights are in subfolders. Name one: {named}."
        if found := next((name for name in here if name.endswith(".onnx")), None):
            return f"has ONNX files, and no safetensors weights. Name a float one, such as {self.repository}/{found}."
        if found := next((name for name in here if name.endswith(".gguf")), None):
            return (
                f"has GGUF files such as {found}, and no safetensors weights. Give the model that they were made "
                f"from, or measure one with `quantkit eval {self.repository}/{found} --against FLOAT`."
            )
        return "has no safetensors weights on the hub, and quantkit never loads pickles."


def _with_external_data(file: str) -> list[str]:
    """An ONNX file, and the names that optimum and torch give its data file."""
    return [file, f"{file}_data*", f"{file}.data"]


def _download_error(name: str, revision: str | None, error: BaseException) -> QuantkitError:
    """Translate a download error: an InputError if retrying cannot help, and otherwise a QuantkitError."""
    from huggingface_hub import errors

    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    absent = f"{name}: no such file or folder, and"
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{name}: a gated model. Accept its terms on the hub, and set HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{name}: the hub has no revision {revision!r} of it.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 404):
        return InputError(
            f"{absent} no such model on the hub. If it is private, set HF_TOKEN to a token that has access."
        )
    if status == 403:
        return InputError(f"{absent} the hub denied access (HTTP 403). Check HF_TOKEN's permissions, and any proxy.")
    if status:
        return QuantkitError(f"{name}: the hub failed to serve it (HTTP {status}). Try again later.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return InputError(f"{absent} the hub's cache lacks it while HF_HUB_OFFLINE is set. Unset that to download it.")
    if is_full_disk(error):
        return QuantkitError(f"{name}: the download failed ({error}). Free some space, or set HF_HOME.")
    kind = QuantkitError if "/" in name else InputError  # a bare name is more often a mistyped folder
    return kind(f"{absent} the download from the hub failed ({error}). Check the network, and run it again to resume.")
