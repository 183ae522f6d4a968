"""`Run`: the directory of one seed of one experiment."""

import contextlib
import dataclasses
import functools
import json
import platform
import shlex
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from halfsight.config.experiment import Experiment, read_config, resolve_experiment
from halfsight.errors import UsageError
from halfsight.methods.plugin_roles import PLUGIN_KINDS
from halfsight.metrics import RETURN
from halfsight.storage.formats import FORMAT, check_format
from halfsight.storage.task_options import is_same_task, select_task_options
from halfsight.tasks.registry import (
    CUSTOM,
    resolve_task,
    runs_user_code,
)
from halfsight.utils.files import (
    PathLike,
    append_line,
    read_text,
    read_toml,
    write_text,
)
from halfsight.utils.imports import is_import_path
from halfsight.utils.plugins import (
    METHOD_ROLE,
    Plugin,
    get_class_name,
    make_missing_plugin_error,
)

_PACKAGES = ("halfsight", "jax", "jaxlib", "equinox", "optax", "numpy")

Row = dict[str, int | float]


@dataclasses.dataclass(frozen=True, init=False)
class Run:
    """One seed of one experiment, on disk. It can be used as a path.

    Args:
        path: The run directory.
    """

    path: Path

    def __init__(self, path: PathLike) -> None:
        object.__setattr__(self, "path", Path(path))

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def find_all(cls, path: PathLike) -> list["Run"]:
        """Return the run at `path`, or those in its `seed-*` subdirectories."""
        directory = Path(path).expanduser()
        seeds = [file.parent for file in directory.glob("seed-*/config.toml")]
        seeds.sort(key=lambda seed: (len(seed.name), seed))
        runs = [Run(seed_directory) for seed_directory in seeds or [directory]]
        for run in runs:
            if not run.config_file.is_file():
                cause = (
                    "has no config.toml" if directory.is_dir() else "is not a directory"
                )
                raise UsageError(f"There is no run at {directory}: it {cause}.")
            check_format(run.config.get("format"), run.config_file)
        return runs

    @classmethod
    def open(cls, path: PathLike) -> "Run":
        """Return the run at `path`, or in its only `seed-*` subdirectory."""
        runs = cls.find_all(path)
        if len(runs) > 1:
            names = "\n".join(f"  {run.path}" for run in runs[:10])
            raise UsageError(f"{path} holds {len(runs)} runs. Name one:\n{names}")
        return runs[0]

    @property
    def config_file(self) -> Path:
        return self.path / "config.toml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def absolute_file(self) -> Path:
        return self.path / "absolute.json"

    @property
    def layout_file(self) -> Path:
        return self.path / "layout.json"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def previous_checkpoint_file(self) -> Path:
        return self.path / "checkpoint.previous.safetensors"

    @property
    def curve_file(self) -> Path:
        return self.path / "curve.png"

    def policy_file(self, *, best: bool = False) -> Path:
        return self.path / ("best.safetensors" if best else "policy.safetensors")

    @property
    def config(self) -> dict[str, Any]:
        """The contents of config.toml: every resolved setting."""
        return read_toml(self.config_file)

    @property
    def code(self) -> dict[str, dict[str, Any]]:
        """The recorded identity of the user's task and of each plug-in, by role."""
        match self.config.get("code"):
            case dict(tables):
                return {role: x for role, x in tables.items() if isinstance(x, dict)}
        return {}

    @property
    def has_started(self) -> bool:
        return self.policy_file().exists() or self.metrics_file.exists()

    @property
    def metrics(self) -> list[Row]:
        """The rows of metrics.jsonl, one for each evaluation."""
        if not self.metrics_file.exists():
            return []
        lines, rows = read_text(self.metrics_file).split("\n"), []
        for number, line in enumerate(lines, 1):
            with contextlib.suppress(ValueError, RecursionError):
                if is_row(row := json.loads(line)):
                    rows.append(row)
                    continue
            # A last line with no newline was being written when the run was killed.
            if line.strip() and number < len(lines):
                raise UsageError(f"{self.metrics_file} is corrupt at line {number}.")
        return rows

    def get_method_and_task(
        self, config: Mapping[str, Any] | None = None
    ) -> tuple[str, str]:
        """Return the names of the run's method and task."""
        match config or self.config:
            case {
                "run": {"method": str(method), "task": str(task)},
                "method": dict(),
                "task": dict(),
            }:
                return method, task
        raise UsageError(
            f"{self.config_file} does not say what was run: it needs `method` and "
            "`task` under [run], and [method] and [task] tables."
        )

    @property
    def plugin_references(self) -> dict[str, str]:
        """The recorded import path of each of the run's plug-ins, by role."""
        choices = self._get_choices().items()
        return {role: choice for role, choice in choices if is_import_path(choice)}

    def check_same_choices(self, choices: Mapping[str, object]) -> None:
        """Raise `UsageError` unless the method and components are the run's."""
        recorded = self._get_choices()
        for role, choice in choices.items():
            expected, name = recorded.get(role), role.replace("_", " ")
            if get_class_name(expected or "") != get_class_name(str(choice)):
                used = f"the {name} {expected}" if expected else f"no custom {name}"
                raise UsageError(f"{self.path} was trained with {used}, not {choice}.")

    def _get_choices(self) -> dict[str, str]:
        method = self.get_method_and_task(config := self.config)[0]
        choices = config["method"] | {METHOD_ROLE: method}
        return {role: str(choices[role]) for role in PLUGIN_KINDS if role in choices}

    def load_experiment(
        self, *changes: Mapping[str, Any], plugins: Mapping[str, Plugin] | None = None
    ) -> Experiment:
        """Return the run's settings, with `changes` applied in order.

        Args:
            *changes: Layers of settings.
            plugins: The loaded plug-ins by role. A custom method is required, because
                its class defines its settings.
        """
        method, task = self.get_method_and_task()
        if is_import_path(method) and METHOD_ROLE not in (plugins or {}):
            raise make_missing_plugin_error({METHOD_ROLE: method}, str(self.path))
        config = read_config(self.config_file, method)
        return resolve_experiment(method, task, config, *changes, plugins=plugins)

    def resolve_task_source(self, source: Any, command: str) -> Any:
        """Return `source` or, for None, the run's task unless that is user code."""
        recorded_name = self.get_method_and_task()[1]
        if source is not None:
            return source
        if not runs_user_code(recorded_name):
            # A data file may have moved together with the run.
            file = self.path / str(self.code.get("task", {}).get("path", ""))
            is_file = recorded_name.startswith("dpomdp/") and file.is_file()
            return f"dpomdp/{file}" if is_file else recorded_name
        if recorded_name.startswith(CUSTOM):
            call = {"eval": "evaluate"}.get(command, command)
            remedy = f"in Python:\n  halfsight.{call}({str(self.path)!r}, task=task)"
        else:
            command_line = shlex.join(
                ["halfsight", command, str(self.path), recorded_name]
            )
            out = {"watch": " --out episode.gif", "export": " --out policy.onnx"}
            remedy = f"if you trust it:\n  {command_line}{out.get(command, '')}"
        raise UsageError(
            f"This run's task, {recorded_name}, is user code, which a run never loads. "
            f"Name the task again, {remedy}"
        )

    def is_same_task(self, source: Any) -> bool:
        """Return whether `source` names the run's task, whose file may have moved."""
        return is_same_task(self.get_method_and_task()[1], source)

    def make_task(self, source: Any = None, /, **changes: Any) -> Any:
        """Make the run's task, or `source`, with the recorded options that apply.

        Args:
            source: A task name, a factory or a `Task`. It is required if the run's
                task is user code.
            **changes: Overrides of the recorded options.
        """
        source = self.resolve_task_source(source, "eval")
        options = select_task_options(
            self.get_method_and_task()[1], self.config["task"], source
        )
        return resolve_task(source, options | changes)

    def write_config(self, experiment: Experiment, seed: int) -> None:
        record = {
            "method": str(experiment.method_name),
            "task": experiment.task_name,
            "budget_schedules": experiment.budget_schedules,
        }
        config = {"format": FORMAT, "run": record, **experiment.to_config(seed)}
        write_text(
            self.config_file, tomli_w.dumps(config | {"versions": _get_versions()})
        )

    def amend_config(self, changes: Mapping[str, Any]) -> None:
        config = self.config
        if config | dict(changes) != config:
            write_text(self.config_file, tomli_w.dumps(config | dict(changes)))

    def set_budget(
        self, steps: int, plugins: Mapping[str, Plugin] | None = None
    ) -> None:
        """Record a budget of `steps`, with the schedules that follow it."""
        config = self.config
        experiment = self.load_experiment({"steps": steps}, plugins=plugins)
        for key in experiment.budget_schedules:
            group, name = key.split(".")
            config[group][name] = getattr(getattr(experiment, group), name)
        self.amend_config(config | {"steps": steps})

    def log(self, row: Mapping[str, int | float]) -> None:
        append_line(self.metrics_file, json.dumps(row))

    def rewrite_log(self, rows: Sequence[Row]) -> None:
        write_text(self.metrics_file, "".join(json.dumps(row) + "\n" for row in rows))


class TrainingStatus(NamedTuple):
    """A progress report, which the `progress` callback receives."""

    run: Run
    seed: int
    steps: int
    budget: int
    row: Row | None
    """The evaluation that has just been logged, if one has."""
    is_initial: bool = False
    """Whether `steps` is where this command starts from."""


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the write lock of `directory`. It is released if the process dies."""
    import filelock

    lock = filelock.FileLock(directory / ".lock", blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(
            f"{directory} is in use: another process is writing it. Wait for it to "
            "end, or stop it."
        ) from None
    try:
        yield
    finally:
        lock.release()


def read_device_count(run: Run) -> int | None:
    """Return the number of devices that `run` began on, if it has begun."""
    count = run.config["run"].get("devices")
    return count if isinstance(count, int) and count > 0 else None


@functools.cache
def _get_versions() -> dict[str, str]:
    versions = {name: metadata.version(name) for name in _PACKAGES}
    return versions | {"python": platform.python_version()}


def is_row(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and {"step", RETURN.key} <= value.keys()
        and all(isinstance(number, int | float) for number in value.values())
    )
