"""Read the safetensors checkpoints of timm or transformers from a directory or from the hub."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from safetensors import SafetensorError, safe_open

from jbc.errors import InputError
from jbc.nn.hub import HUB_PREFIX, Repository
from jbc.nn.weights import Shapes, VariablePath, Variables

Renames = Sequence[tuple[str, str]]
"""Pairs (regular expression, replacement) that are applied in order to each tensor name."""

_WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_PICKLE_SUFFIXES = (".bin", ".pth", ".pt", ".ckpt")
_CONVERSION_SCRIPT = (
    "import sys, torch, safetensors.torch as s; "
    "w = torch.load(sys.argv[1], 'cpu', weights_only=True); "
    "s.save_file({k: v.contiguous().clone() for k, v in w.items()}, sys.argv[2])"
)
# The transposition from PyTorch's layout to Flax's for dense and convolution kernels, by rank.
_FLAX_AXIS_ORDERS = {2: (1, 0), 4: (2, 3, 1, 0)}


class _TensorEntry(NamedTuple):
    """The file that stores a tensor, and the tensor's shape."""

    file: Path
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Checkpoint:
    """A safetensors checkpoint and the JSON configs in the same directory, all read lazily."""

    file: Path
    """The safetensors file, or the index file of a sharded checkpoint."""
    repository: Repository | None = None
    """The hub repository, pinned to a commit, or None for a local checkpoint."""

    def __str__(self) -> str:
        return self.repository.name if self.repository else str(self.file)

    @property
    def source(self) -> str:
        """The location string that `locate_checkpoint` resolves to exactly this checkpoint."""
        return str(self.repository or self.file.absolute())

    @property
    def is_gated(self) -> bool:
        """Whether access to the checkpoint may be restricted.

        The value is always true for a local file, because the origin of such a file is unknown.
        """
        return self.repository is None or self.repository.is_gated(self.file.name)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The contents of config.json, or an empty dictionary if that file is missing."""
        return self._read_json("config.json")

    @property
    def architecture(self) -> str:
        """The config's `architecture` (timm) or `model_type` (transformers), or "" if absent."""
        return str(self.config.get("architecture") or self.config.get("model_type") or "")

    @property
    def is_timm_format(self) -> bool:
        """Whether timm, rather than transformers, wrote the config."""
        return "architecture" in self.config

    def read_normalisation(self) -> dict[str, Any]:
        """Return the `mean` and `std` of the input normalisation, for RGB in [0, 1]."""
        scale = 1
        if self.is_timm_format:
            file_name, keys = "config.json", ("mean", "std")
            settings = self.config.get("pretrained_cfg", self.config)
        else:
            file_name, keys = "preprocessor_config.json", ("image_mean", "image_std")
            settings = self._read_json(file_name)
            scale = 255
            if settings.get("do_rescale", True):
                scale *= settings.get("rescale_factor", 1 / 255)
        values = [0, 1]
        if settings.get("do_normalize", True):
            values = [settings.get(key) for key in keys]
        if None in values:
            raise self._build_missing_normalisation_error(file_name, keys)
        mean, std = (np.broadcast_to(np.asarray(value, float), 3) / scale for value in values)
        if not (np.isfinite([mean, std]).all() and (std > 0).all()):
            raise InputError(
                f"The checkpoint {self} has {keys[0]}={values[0]} and {keys[1]}={values[1]} in "
                f"{file_name}. Both must be finite, and {keys[1]} must be positive.",
                code="invalid_checkpoint_normalisation",
            )
        return {"mean": tuple(mean.tolist()), "std": tuple(std.tolist())}

    def _build_missing_normalisation_error(
        self, file_name: str, keys: tuple[str, str]
    ) -> InputError:
        """Return the error for a config file `file_name` that lacks the normalisation `keys`."""
        download_step = ""
        if self.repository:
            download_step = f" after `{self.repository.format_download_command('DIRECTORY')}`"
        return InputError(
            f"The checkpoint {self} does not specify an input normalisation. Add the model card's "
            f'"{keys[0]}" and "{keys[1]}", three numbers each, to {file_name} in the '
            f"checkpoint directory{download_step}.",
            code="missing_checkpoint_normalisation",
        )

    def require_settings(self, settings: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
        """Raise an `InputError` unless `supported` contains every key and value of `settings`.

        `settings` are config entries that change the network's computation without changing any
        tensor's name or shape.
        """
        for name, value in settings.items():
            if name not in supported or value != supported[name]:
                raise InputError(
                    f"The checkpoint {self} has the setting {name}={value}, which jbc's trunks do "
                    "not support. Use another checkpoint.",
                    code="unsupported_checkpoint_setting",
                )

    @cached_property
    def _tensor_entries(self) -> dict[str, _TensorEntry]:
        """The file and shape of every tensor in all shards, keyed by the stored tensor name."""
        entries = {}
        for file in self._iter_shards():
            with _open_safetensors(file) as reader:
                for name in reader.keys():  # noqa: SIM118 (the reader is not iterable)
                    entries[name] = _TensorEntry(file, tuple(reader.get_slice(name).get_shape()))
        return entries

    def get_shapes(self, renames: Renames) -> dict[str, tuple[int, ...]]:
        """Return the shape of each tensor, keyed by the tensor name after applying `renames`."""
        return {
            name: self._tensor_entries[stored_name].shape
            for name, stored_name in self._map_to_stored_names(renames).items()
        }

    def read(
        self,
        shapes: Shapes,
        *,
        architecture: str,
        renames: Renames,
        get_tensor_names: Callable[[VariablePath], Sequence[str]],
        unused_pattern: str,
    ) -> Variables:
        """Read the tensors into float32 Flax variables.

        Args:
            shapes: The expected shape of each variable.
            architecture: The name of the expected architecture, for error messages.
            renames: The substitutions to apply to the stored tensor names.
            get_tensor_names: A function from a variable's path to the names, after `renames`, of
                the tensors that are concatenated to form the variable.
            unused_pattern: A regular expression for the tensors that may remain unread. Any other
                unread tensor is an error, because the checkpoint of a deeper network would
                otherwise load into a shallower architecture.

        Returns:
            The nested variables, on the default device.
        """
        stored_names = self._map_to_stored_names(renames)
        names_by_path = {path: get_tensor_names(path) for path in shapes}
        required_names = [name for names in names_by_path.values() for name in names]
        for name in required_names:
            if name not in stored_names:
                raise self.build_missing_tensor_error(architecture, name)
        for name in sorted(stored_names.keys() - set(required_names)):
            if not re.search(unused_pattern, name):
                reason = f"the checkpoint has the unexpected tensor {stored_names[name]}"
                raise self.build_mismatch_error(architecture, reason, code="unexpected_tensor")

        arrays = {}
        for path, names in names_by_path.items():
            tensor = np.concatenate([self._read_tensor(stored_names[name]) for name in names])
            axis_order = _FLAX_AXIS_ORDERS.get(tensor.ndim, range(tensor.ndim))
            array = np.ascontiguousarray(tensor.transpose(*axis_order))
            if array.shape != shapes[path]:
                reason = (
                    f"the tensor {stored_names[names[0]]} has shape {tensor.shape}, which is "
                    f"{array.shape} in Flax's axis order, but {shapes[path]} is expected"
                )
                raise self.build_mismatch_error(architecture, reason, code="tensor_shape_mismatch")
            arrays[path] = jax.device_put(array)
        return unflatten_dict(arrays)

    def build_mismatch_error(self, architecture: str, reason: str, *, code: str) -> InputError:
        """Return an `InputError` that reports `reason` as a mismatch with `architecture`."""
        return InputError(
            f"The checkpoint {self} does not match the architecture {architecture}: {reason}. "
            "Set network.trunk to the checkpoint's architecture, or use other weights.",
            code=code,
        )

    def build_missing_tensor_error(self, architecture: str, name: str) -> InputError:
        """Return the error for a checkpoint that lacks the tensor `name` of `architecture`."""
        reason = f"the tensor {name} is missing"
        return self.build_mismatch_error(architecture, reason, code="missing_tensor")

    def _map_to_stored_names(self, renames: Renames) -> dict[str, str]:
        """Return a mapping from each tensor name after applying `renames` to the stored name."""
        stored_names = {}
        for stored_name in self._tensor_entries:
            name = stored_name
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name)
            stored_names[name] = stored_name
        return stored_names

    def _read_tensor(self, name: str) -> np.ndarray:
        """Return the tensor `name` as float32; raise `InputError` if quantised or non-finite."""
        file = self._tensor_entries[name].file
        with _open_safetensors(file) as reader:
            tensor = np.atleast_1d(reader.get_tensor(name))
        if not jax.dtypes.issubdtype(tensor.dtype, np.floating):
            raise InputError(
                f"{file} is quantised: the tensor {name} has dtype {tensor.dtype}. Use "
                "floating-point weights.",
                code="quantised_checkpoint",
            )
        tensor = tensor.astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise InputError(
                f"{file} is corrupt: the tensor {name} has "
                f"{np.count_nonzero(~np.isfinite(tensor))} non-finite value(s). Download the file "
                "again.",
                code="non_finite_tensor",
            )
        return tensor

    def _iter_shards(self) -> Iterator[Path]:
        """Yield the local path of each safetensors file, downloading any uncached file."""
        if self.file.name != _INDEX_FILE:
            yield self.file
            return
        weight_map = self._read_json(_INDEX_FILE).get("weight_map")
        if not isinstance(weight_map, dict):
            raise InputError(
                f"The shard index {self.file} has no weight_map object. Download the checkpoint "
                "again.",
                code="invalid_shard_index",
            )
        for name in sorted({str(name) for name in weight_map.values()}):
            # A name with a directory component could point outside the checkpoint.
            shard = self._find_sibling_file(name) if Path(name).name == name else None
            if shard is None:
                raise InputError(
                    f"The checkpoint {self} lists the shard {name}, which is not in the checkpoint "
                    "directory. Download the checkpoint again.",
                    code="missing_checkpoint_shard",
                )
            yield shard

    def _find_sibling_file(self, name: str) -> Path | None:
        """Return the file `name` in the checkpoint's directory or repository, or None."""
        if self.repository:
            return self.repository.fetch(name)
        file = self.file.with_name(name)
        return file if file.is_file() else None

    def _read_json(self, name: str) -> dict[str, Any]:
        """Return the JSON object in the sibling file `name`, or {} if the file is missing."""
        file = self._find_sibling_file(name)
        if file is None:
            return {}
        try:
            return dict(json.loads(file.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"{file} cannot be read as a JSON object ({error}). Fix the file, or download the "
                "checkpoint again.",
                code="invalid_checkpoint_json",
            ) from error


def locate_checkpoint(weights: str | Path) -> Checkpoint:
    """Return the checkpoint at `weights`: hf:OWNER/NAME[@REVISION], a directory or a file."""
    if isinstance(weights, str) and weights.startswith(HUB_PREFIX):
        return _locate_hub_checkpoint(Repository.parse(weights))
    path = Path(weights).expanduser()
    candidates = [path]
    if path.is_dir():
        candidates = [path / _WEIGHTS_FILE, path / _INDEX_FILE, *sorted(path.glob("*"))]
    for file in candidates:
        if not file.is_file():
            continue
        if file.suffix in _PICKLE_SUFFIXES:
            raise InputError(
                f"{file} is a pickle file. {_format_conversion_hint(file)}",
                code="pickled_checkpoint",
            )
        if file == path or file.name in (_WEIGHTS_FILE, _INDEX_FILE):
            return Checkpoint(file)
    raise InputError(
        f"No checkpoint exists at {path}. Specify hf:OWNER/NAME for the hub, a .safetensors file, "
        f"or a directory that contains {_WEIGHTS_FILE}. network.weights also accepts imagenet and "
        "random.",
        code="checkpoint_not_found",
    )


def _locate_hub_checkpoint(repository: Repository) -> Checkpoint:
    """Return the checkpoint in `repository`, pinned to a commit."""
    pinned = repository.pin_revision([_WEIGHTS_FILE, _INDEX_FILE])
    if pinned is None:
        raise InputError(
            f"The repository {repository.name} has no {_WEIGHTS_FILE}. If the repository has a "
            f"pickle file, run `{repository.format_download_command('DIRECTORY')}`. "
            + _format_conversion_hint(Path("DIRECTORY", "pytorch_model.bin")),
            code="hub_safetensors_not_found",
        )
    pinned_repository, file = pinned
    return Checkpoint(file, pinned_repository)


def _format_conversion_hint(pickle_file: Path) -> str:
    """Return a hint whose last line is the command that converts `pickle_file` to safetensors."""
    arguments = shlex.join([str(pickle_file), str(pickle_file.with_name(_WEIGHTS_FILE))])
    return (
        "jbc does not load pickle files, because unpickling can execute code. Convert the file "
        "with this command where PyTorch is installed, then pass the file's directory to jbc:\n"
        f'python -c "{_CONVERSION_SCRIPT}" {arguments}'
    )


@contextmanager
def _open_safetensors(file: Path) -> Iterator[Any]:
    """Yield a reader for the safetensors `file`, converting read errors to `InputError`."""
    try:
        with safe_open(file, "numpy") as reader:
            yield reader
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{file} is corrupt or is not a safetensors file ({error}). Delete the file, and "
            "download the checkpoint again.",
            code="corrupt_safetensors",
        ) from error
