"""Plots final scores against each setting that varies between groups."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes

from halfsight.metrics import RETURN, WIN_RATE
from halfsight.reports import plotting, statistics
from halfsight.reports.groups import Group, format_label, get_natural_sort_key
from halfsight.reports.plotting import LineStyles, RenderedFigure

PanelGroups = dict[str, dict[str, Group]]
"""The groups in one panel, by method label and then by the setting's value."""


def plot_ablations(groups: Sequence[Group]) -> Iterator[RenderedFigure]:
    """Yield a figure for each setting that varies, with a panel for each task."""
    for setting, panels_by_task in _find_ablations(groups).items():
        for tasks in plotting.split_into_figures(list(panels_by_task)):
            panels = [panels_by_task[task] for task in tasks]
            styles = plotting.assign_styles(
                method for panel in panels for method in panel
            )
            figure, all_axes = plotting.create_panels(tasks)
            for axes, panel in zip(all_axes, panels, strict=True):
                _plot_panel(axes, panel, setting, styles)
            plotting.add_legend(figure, styles)
            caption = f"Final scores against {setting}: means, with 95% intervals."
            plotted = [group for panel in panels for group in _list_groups(panel)]
            yield plotting.render_figure(
                figure, f"ablation-{setting}", caption, plotted
            )


def _find_ablations(groups: Sequence[Group]) -> dict[str, dict[str, PanelGroups]]:
    """Return, by setting and task, the panels in which a method has several values."""
    panels: dict[str, dict[str, PanelGroups]] = defaultdict(
        lambda: defaultdict(lambda: defaultdict(dict))
    )
    for group in (group for group in groups if group.scores and not group.has_goal):
        variants = {"task": group.task_variant, "method": group.method_variant}
        for prefix, variant in variants.items():
            for name, value in variant.items():
                fixed = variants | {
                    prefix: {k: x for k, x in variant.items() if k != name}
                }
                task_label = format_label(group.task_name, fixed["task"])
                task = f"{group.environment}/{task_label}"
                method = format_label(group.method_name, fixed["method"])
                is_top_level = prefix == "method" and name in ("method", "steps")
                setting = name if is_top_level else f"{prefix}.{name}"
                panels[setting][task][method][value] = group
    ablations = {
        setting: {
            task: panel
            for task, panel in panels_by_task.items()
            if any(len(groups_by_value) > 1 for groups_by_value in panel.values())
        }
        for setting, panels_by_task in panels.items()
    }
    return {setting: tasks for setting, tasks in ablations.items() if tasks}


def _list_groups(panel: PanelGroups) -> list[Group]:
    return [group for by_value in panel.values() for group in by_value.values()]


def _plot_panel(
    axes: Axes, panel: PanelGroups, setting: str, styles: LineStyles
) -> None:
    values = {value for groups_by_value in panel.values() for value in groups_by_value}
    values = sorted(values, key=get_natural_sort_key)
    groups = _list_groups(panel)
    # A win rate that is 0 everywhere is less informative than the return.
    has_wins = any(g.scores.get(WIN_RATE.key, np.zeros(1)).any() for g in groups)
    metric = WIN_RATE if has_wins or RETURN.key not in groups[0].scores else RETURN
    for index, (method, groups_by_value) in enumerate(panel.items()):
        offset = 0.3 * (index - (len(panel) - 1) / 2) / len(panel)
        for value, group in groups_by_value.items():
            if metric.key in group.scores:
                mean, *interval = statistics.estimate_mean(
                    group.scores[metric.key], is_fraction=metric.is_fraction
                )
                x, colour = values.index(value) + offset, styles[method]["color"]
                axes.plot([x] * 2, interval, color=colour, alpha=0.6)
                axes.plot(x, mean, "o", color=colour, markersize=4.5, clip_on=False)
    rotation = 35 if sum(map(len, values)) > 30 else 0
    axes.set_xticks(range(len(values)), [x[-24:] for x in values], rotation=rotation)
    axes.set(xlabel=setting, xlim=(-0.5, len(values) - 0.5))
    plotting.configure_score_axis(axes, metric)
