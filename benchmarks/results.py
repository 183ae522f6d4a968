"""Run the built-in studies at their quick budgets, and update docs/results.md.

    python benchmarks/results.py --out runs/papers [SECTION ...]

A section is a study, or a subset of its tasks. Unfinished runs are resumed. The script
updates each section's figures and CSV files; the verdicts are edited separately.
"""

import argparse
import shutil
from pathlib import Path
from typing import NamedTuple

from markdown_tables import PERFORMANCE_PAGE, replace_marked_section

import halfsight as hs

RESULTS_PAGE = PERFORMANCE_PAGE.with_name("results.md")
CSV_FILES = ("summary.csv", "differences.csv")


class Section(NamedTuple):
    """A marked section of the page, and the study that fills it."""

    baseline: str | None
    """The report's `against` argument."""
    figures: dict[str, str]
    """The alt text of each figure to display, by file name without its suffix."""
    study: str | None = None
    """The study's name, if it differs from the section's."""
    tasks: tuple[str, ...] = ()
    """A subset of the study's tasks. Empty selects all."""


WIN_RATE_FIGURE = {"battle-win-rate-steps": "Win rate against steps"}
RETURN_FIGURE = {"battle-return-steps": "Return against steps"}
SMALL_MAPS = ("battle/8m", "battle/3s5z", "battle/5m_vs_6m")
LARGE_MAPS = ("battle/2c_vs_64zg", "battle/MMM2", "battle/27m_vs_30m")
SECTIONS = {
    "elp-small": Section("elp", WIN_RATE_FIGURE, "elp-main", SMALL_MAPS),
    "elp-large": Section(
        "elp", WIN_RATE_FIGURE | RETURN_FIGURE, "elp-main", LARGE_MAPS
    ),
    "elp-qmix": Section("qmix", WIN_RATE_FIGURE, tasks=SMALL_MAPS),
    "elp-qmix-large": Section("qmix", WIN_RATE_FIGURE, "elp-qmix", LARGE_MAPS),
    "elp-sight": Section("qmix", WIN_RATE_FIGURE),
    "elp-mixer": Section("elp (mixer=qmix)", WIN_RATE_FIGURE),
    "elp-state": Section(None, WIN_RATE_FIGURE),
    "medium-main": Section(
        "maddpg-m",
        {
            "spread-return-steps": "Return against steps",
            "spread-levels": "Intrinsic return, routing accuracy and return",
        },
    ),
    "medium-hold": Section(
        "maddpg-m (hold=5 intrinsic=true)",
        {"spread-routing-accuracy-steps": "Routing accuracy against steps"},
    ),
}


def run_section(name: str, output_directory: Path) -> Path:
    """Run a section's study and its report, and return the report's directory."""
    section = SECTIONS[name]
    study_directory = output_directory / name
    report_directory = output_directory / f"{name}-report"
    hs.study(section.study or name, out=study_directory, only=section.tasks)
    hs.report(study_directory, out=report_directory, against=section.baseline)
    return report_directory


def publish_section(name: str, report_directory: Path) -> None:
    """Copy a report's figures and CSV files to docs/results/, and link them."""
    destination = RESULTS_PAGE.with_suffix("") / name
    destination.mkdir(parents=True, exist_ok=True)
    for filename in (*CSV_FILES, *(f"{stem}.png" for stem in SECTIONS[name].figures)):
        shutil.copyfile(report_directory / filename, destination / filename)
    replace_marked_section(RESULTS_PAGE, name, lambda _: format_section(name))


def format_section(name: str) -> str:
    """Return the Markdown between a section's markers."""
    images = [
        f"![{alt_text}](results/{name}/{stem}.png)"
        for stem, alt_text in SECTIONS[name].figures.items()
    ]
    links = [f"[{filename}](results/{name}/{filename})" for filename in CSV_FILES]
    return "\n\n".join([*images, f"Data: {', '.join(links)}."])


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument(
        "sections", nargs="*", metavar="|".join(SECTIONS), default=SECTIONS
    )
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    for name in arguments.sections:
        publish_section(name, run_section(name, arguments.out))


if __name__ == "__main__":
    main()
