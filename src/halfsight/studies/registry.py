"""The registry of built-in studies. It loads without JAX."""

from pathlib import Path

from halfsight.errors import make_unknown_name_error
from halfsight.utils.files import PathLike, read_toml

_STUDY_FILES = {
    file.stem: file for file in sorted(Path(__file__).with_name("named").glob("*.toml"))
}


def get_descriptions() -> dict[str, str]:
    """Return each built-in study's one-line description, by name."""
    return {name: read_toml(file)["about"] for name, file in _STUDY_FILES.items()}


def find_study_file(study: PathLike) -> Path:
    """Return the TOML file of a study.

    Args:
        study: A path or a built-in study's name. A string with no directory and no
            suffix is tried as a name first.

    Raises:
        UsageError: If such a string is neither a built-in study nor a file.
    """
    path = Path(study).expanduser()
    if isinstance(study, str) and path.name == study and not path.suffix:
        name = study.lower().replace("_", "-")
        if name in _STUDY_FILES:
            return _STUDY_FILES[name]
        if not path.is_file():
            raise make_unknown_name_error("study", study, _STUDY_FILES)
    return path
