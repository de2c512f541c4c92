"""Reads a config from a Python file with `get_config()`, or from a saved `config.json`."""

import importlib.util
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType

from etils import epath
from ml_collections import ConfigDict

from meshfit.configs import stored
from meshfit.configs.validation import complete
from meshfit.errors import UsageError, suggest

_SAVED = "config.json"


def load_config(path: epath.PathLike) -> ConfigDict:
    """Loads the config at `path`: a `.py` file, a saved `.json` file or a run directory.

    `file.py:text` calls `get_config("text")`, as ml_collections does.
    """
    name, has_argument, argument = os.fspath(path).partition(".py:")
    if name.startswith("gs://") and not has_argument:
        return _load_saved(epath.Path(name) if name.endswith(".json") else epath.Path(name, _SAVED))
    file = Path(name + ".py" if has_argument else name).expanduser()
    if file.is_dir():
        file /= _SAVED
    if not file.is_file():
        near = [str(p) for p in file.parent.glob("*") if p.suffix in (".py", ".json")]
        hint = suggest(str(file), near) if near else "Check the path."
        raise UsageError(f"The config file {file} does not exist. {hint}")
    if file.suffix.lower() == ".json":
        return _load_saved(file.absolute())
    if file.suffix != ".py":
        raise UsageError(f"{file} is not a config: give a .py file or a saved config.json.")
    module = _import_file(file.resolve())
    if not callable(getattr(module, "get_config", None)):
        raise UsageError(f"{file} has no get_config(). Add one that returns the config.")
    arguments = [argument] if has_argument else []
    try:
        inspect.signature(module.get_config).bind(*arguments)
    except TypeError:
        fix = f"takes no text. Give {file} alone" if arguments else f"needs text. Give {file}:TEXT"
        raise UsageError(f"get_config() {fix}.") from None
    config = module.get_config(*arguments)
    if config is None:
        raise UsageError(f"get_config() in {file} returned None. End it with `return config`.")
    return complete(config)


def _load_saved(file: Path | epath.Path) -> ConfigDict:
    try:
        saved = stored.read_config(file)
    except FileNotFoundError:
        raise UsageError(f"The config file {file} does not exist. Check the path.") from None
    stored.expose_trainer(saved)
    config = stored.from_json(saved)
    # A run that was copied or moved goes on where it is, not where it was.
    is_a_run = any((file.parent / name).exists() for name in ("starts.jsonl", "checkpoints"))
    if file.name == _SAVED and is_a_run and not stored.has_edited_workdir(saved):
        config.workdir = str(file.parent)
    return config


def _import_file(file: Path) -> ModuleType:
    if str(file.parent) not in sys.path:
        # Last, so that a config called `jax.py` or `trainer.py` shadows nothing.
        sys.path.append(str(file.parent))
    name = file.stem.replace(".", "_")
    existing = None if name == "__main__" else importlib.util.find_spec(name)
    if existing and not (existing.origin and Path(existing.origin).resolve() == file):
        name += "_config"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except SyntaxError as error:
        if error.filename not in (None, str(file)):
            raise
        if not error.lineno:  # Python could not read the file at all.
            raise UsageError(f"{file}: {error.msg}. Save it as UTF-8, not UTF-16.") from None
        raise UsageError(f"{file}, line {error.lineno}: {error.msg}.") from None
    return module
