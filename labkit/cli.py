"""The `labkit` command."""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from labkit.errors import LabkitError, byte_size
from labkit.measuring import tables
from labkit.measuring.features import tried_out
from labkit.measuring.store import store
from labkit.runtime.devices import devices, install_advice, pick


def copy_notebooks(folder: Path) -> tuple[list[str], list[str]]:
    """Gives the names that were copied, and those that were kept because they exist."""
    package = Path(__file__).parent
    shipped = package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"
    copied: list[str] = []
    kept: list[str] = []
    folder.mkdir(parents=True, exist_ok=True)
    for notebook in sorted(shipped.glob("*.ipynb")):
        try:
            with notebook.open("rb") as source, (folder / notebook.name).open("xb") as copy:
                shutil.copyfileobj(source, copy)
            copied.append(notebook.name)
        except FileExistsError:
            kept.append(notebook.name)
    return copied, kept


def _open(folder: Path, launch: bool, extra: Sequence[str]) -> int:
    copied, kept = copy_notebooks(folder)
    counts = f"{len(copied)} notebooks copied, {len(kept)} already there and left as they are"
    print(f"{folder.resolve()}: {counts}.", flush=True)
    command = [sys.executable, "-m", "jupyterlab", "00-index.ipynb", *extra]
    return subprocess.call(command, cwd=folder) if launch else 0


def _list_devices() -> int:
    try:
        default = pick()
    except LabkitError as error:
        default = None
        print(str(error)[0].upper() + str(error)[1:])
    for device in devices():
        target = tried_out(device)._target
        units = "" if target.units_guessed else f"{target.compute_units} compute units, "
        print(f"{'*' if device == default else ' '} {device}")
        memory = byte_size(target.most_local_bytes)
        print(f"    {units}groups of up to {target.max_items}, {memory} of local memory")
        if extras := ["wgmma"] * target.wgmma + ["bulk copies"] * target.bulk_copies:
            print(f"    tried and working: {', '.join(extras)}")
    if default:
        print("* is the default. Choose another with device= or LABKIT_DEVICE.")
    if default and default.kind != "gpu":
        print(f"No GPU was found. {install_advice()}")
    return 0 if default else 1


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "labkit", description="An interactive kernel lab. With no command, runs `open`."
    )
    commands = parser.add_subparsers(dest="command")
    opening = commands.add_parser(
        "open", help="copy the notebooks to a folder and open JupyterLab, which gets any other option"
    )
    opening.add_argument("folder", nargs="?", type=Path, default=Path("labkit-notebooks"))
    opening.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    commands.add_parser("devices", help="list the devices, or say what to install")
    results = commands.add_parser("results", help="export every stored measurement")
    results.add_argument("file", help="a .csv or .json file")
    words = list(sys.argv[1:] if arguments is None else arguments)
    named = bool(words) and words[0] in (*commands.choices, "-h", "--help")
    given, extra = parser.parse_known_args(words if named else ["open", *words])
    if extra and given.command != "open":
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    try:
        if given.command == "results":
            found = store().everything()
            print(f"{len(found)} measurements written to {tables.write(given.file, found)}.")
            return 0
        if given.command == "devices":
            return _list_devices()
        return _open(given.folder, not given.copy_only, extra)
    except (LabkitError, OSError) as error:
        print(f"labkit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
