"""MkDocs hooks that generate the home page, the API reference and the settings."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from mkdocs.structure.files import File, Files
from pydantic.fields import FieldInfo

import halfsight
from halfsight.config.experiment import EvalSettings, TrainSettings
from halfsight.methods.registry import METHODS
from halfsight.studies.slurm_settings import SlurmSettings
from halfsight.tasks.registry import FAMILIES
from halfsight.utils.settings import Settings
from halfsight.utils.standard_names import STANDARD_NAMES

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
# The public members of the classes that also have internal ones.
PUBLIC_MEMBERS = {
    "Channel": "initial_carry, __call__, get_senders",
    "Normaliser": "initial_state, __call__, update_normaliser",
    "Policy": "spec, reset, act",
    "Run": "path, config, metrics",
    "Task": "spec, can_win, start, advance, observe, reset, step, batched",
}
COLUMNS = ("setting", "standard name", "default", "description")


def on_files(files: Files, config: Any) -> Files:
    """Add README.md as the home page, with its links relative to `docs/`."""
    readme = (REPOSITORY_ROOT / "README.md").read_text(encoding="utf-8")
    home_page = re.sub(r'(\]\(|src=")docs/', r"\1", readme)
    files.append(File.generated(config, "index.md", content=home_page))
    for name in ("LICENSE", "CHANGELOG.md"):
        source_path = str(REPOSITORY_ROOT / name)
        files.append(File.generated(config, name, abs_src_path=source_path))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Replace each `<!-- generated: NAME -->` marker with its generated Markdown."""
    formatters = {"api": format_api_reference, "settings": format_settings_reference}
    return re.sub(
        r"^<!-- generated: (\w+) -->$",
        lambda match: formatters[match[1]](),
        markdown,
        flags=re.MULTILINE,
    )


def format_api_reference() -> str:
    """Return one mkdocstrings directive for each public name, functions first."""
    names = sorted(halfsight.__all__, key=lambda name: (name[0].isupper(), name))
    return "\n\n".join(map(format_api_directive, names))


def format_api_directive(name: str) -> str:
    directive = f"::: halfsight.{name}"
    if name in PUBLIC_MEMBERS:
        directive += f"\n    options:\n      members: [{PUBLIC_MEMBERS[name]}]"
    return directive


def format_settings_reference() -> str:
    """Return the tables of the training, evaluation, method, task and Slurm groups."""
    sections = [
        "## Training",
        format_table(TrainSettings, prefix=""),
        "## Evaluation",
        format_table(EvalSettings, prefix="eval."),
        "## Methods",
        *format_method_sections(),
        "## Tasks",
        *format_task_sections(),
        "## Slurm",
        format_table(SlurmSettings, prefix="slurm."),
    ]
    return "\n\n".join(sections)


def format_method_sections() -> Iterable[str]:
    """Yield one section for each settings class, listing the methods that use it."""
    names_by_class: dict[type[Settings], list[str]] = {}
    for name, method in METHODS.items():
        names_by_class.setdefault(method.settings, []).append(name)
    for settings_class, names in names_by_class.items():
        overrides = {name: METHODS[name].defaults for name in names}
        yield f"### {format_names(names)}"
        yield format_table(settings_class, "method.", overrides)


def format_task_sections() -> Iterable[str]:
    """Yield one section for each settings class, listing the tasks that use it."""
    names_by_class: dict[type[Settings], list[str]] = {}
    for prefix, family in FAMILIES.items():
        classes = {member: family.settings(member) for member in family.members()}
        is_uniform = len(set(classes.values())) == 1
        for member, settings_class in classes.items():
            name = f"{prefix}/*" if is_uniform else f"{prefix}/{member}"
            names = names_by_class.setdefault(settings_class, [])
            if name not in names:
                names.append(name)
    for settings_class, names in names_by_class.items():
        yield f"### {format_names(names)}"
        if settings_class.model_fields:
            yield format_table(settings_class, "task.")
        if settings_class.model_config.get("extra") == "allow":
            yield "Other options are [passed to the factory](environments.md#options)."
        elif not settings_class.model_fields:
            yield "These tasks have no settings."


def format_table(
    settings_class: type[Settings],
    prefix: str,
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
) -> str:
    """Return a Markdown table with one row for each field of `settings_class`.

    `overrides` maps a method's name to the defaults that the registry sets for it.
    """
    rows = [COLUMNS, ("---",) * len(COLUMNS)]
    for name, field in settings_class.model_fields.items():
        cells = (
            f"`{prefix}{name}`",
            format_names(STANDARD_NAMES.get(name, ())),
            format_default(name, field, overrides or {}),
            format_description(field),
        )
        rows.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def format_default(
    name: str, field: FieldInfo, overrides: Mapping[str, Mapping[str, Any]]
) -> str:
    """Return the field's default, or each method's if the methods differ."""
    class_default = field.get_default(call_default_factory=True)
    defaults = {
        method: format_value(values.get(name, class_default))
        for method, values in overrides.items()
    }
    if len(set(defaults.values())) > 1:
        return "<br>".join(f"{method}: {text}" for method, text in defaults.items())
    return next(iter(defaults.values()), format_value(class_default))


def format_description(field: FieldInfo) -> str:
    description = " ".join((field.description or "").split())
    if get_origin(field.annotation) is Literal:
        description += f" Choices: {format_names(get_args(field.annotation))}."
    return description.replace("|", r"\|").strip()


def format_value(value: Any) -> str:
    return "unset" if value is None else f"`{json.dumps(value)}`"


def format_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
