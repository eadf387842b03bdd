"""NumPy's .npy and .npz files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kernelry.cli.files import written_whole
from kernelry.engine.data.dtypes import Array
from kernelry.engine.errors import ArgumentError


def read_arrays(path: str) -> Array | dict[str, Array]:
    """The array of an .npy file, or those of an .npz file by name, whatever the file is called."""
    kind, writer = ".npy", "save"
    try:
        with open(path, "rb") as stream:
            if not stream.peek().startswith(b"PK"):
                return np.lib.format.read_array(stream, allow_pickle=False)
            kind, writer = ".npz", "savez"
            with zipfile.ZipFile(stream) as archive:
                return {
                    name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                    for name in archive.namelist()
                }
    except OSError as error:
        raise ArgumentError(f"Cannot read {path!r}: {error.strerror or error}.") from None
    # zipfile raises RuntimeError for encryption, and for compression that it lacks.
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ArgumentError(
            f"{path!r} is not a whole {kind} file of numbers ({error}). "
            f"Write it with numpy.{writer}."
        ) from None


def write_arrays(arrays: Mapping[str, Array], path: Path) -> None:
    # numpy.savez takes names as keywords, so it fails for an output that is called "file".
    with written_whole(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
