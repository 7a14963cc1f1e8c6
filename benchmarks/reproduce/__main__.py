"""Runs a study, and writes its tables and charts. Run it again to resume."""

import argparse
import dataclasses
import json
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.reproduce import charts, tables
from benchmarks.reproduce.methods import METHODS
from benchmarks.reproduce.presets import PRESETS
from benchmarks.reproduce.study import Study
from benchmarks.results import fill_page, read_results

RESULTS_DIRECTORY = Path(__file__).parent / "results"


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("preset", choices=PRESETS)
    add("--studies", nargs="*", help="work on these data sets only")
    add("--methods", nargs="*", choices=METHODS, help="work on these methods only")
    add("--data", nargs="*", default=[], metavar="NAME=PATH", help="read a data set from a file")
    add("--corrupted", help="a directory in the layout of CIFAR-10-C")
    add("--change", type=json.loads, default={}, help="JSON with other values of StudyConfig")
    add(
        "--grids",
        type=json.loads,
        default={},
        help="JSON with other settings to tune methods among",
    )
    add("--seeds", type=int, help="run only this many of each method's seeds")
    add("--workers", type=int, default=1, help="the number of processes")
    add("--results", type=Path, help="the JSON file, by default results/PRESET.json")
    add("--models", type=Path, default=Path("runs/reproduce"), help="the trained models' directory")
    add("--pages", type=Path, nargs="*", default=[], help="Markdown files that hold the tables")
    add("--charts", type=Path, help="the charts' directory")
    return parser


def list_jobs(studies: Sequence[Study], methods: Sequence[str]) -> list[Callable[[], object]]:
    """Return the unfinished work. Each job follows those whose files it waits for."""
    pairs = [(study, name) for study in studies for name in methods if not study.is_scored(name)]
    tuned = {(id(s), METHODS[name].tuned_as or name): s for s, name in pairs}
    is_tuned = {name: bool(METHODS[name].grid or METHODS[name].tuned_as) for name in methods}
    runs = {
        tuned_flag: [
            partial(study.train_run, name, seed)
            for study, name in pairs
            if is_tuned[name] == tuned_flag
            for seed in study.list_seeds(name)
        ]
        for tuned_flag in (False, True)
    }
    tuning = [
        partial(study.score_setting, name, setting)
        for (_, name), study in tuned.items()
        for setting in study.get_grid(name)
    ]
    scoring = [partial(study.score_method, name) for study, name in pairs]
    return [*runs[False], *tuning, *runs[True], *scoring]


def run_jobs(jobs: Sequence[Callable[[], object]], worker_count: int) -> None:
    if worker_count == 1:
        for job in jobs:
            job()
        return
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


def main(argv: list[str] | None = None) -> None:
    parser = create_parser()
    arguments = parser.parse_args(argv)
    preset = PRESETS[arguments.preset]
    configs = {c.name: dataclasses.replace(c, **arguments.change) for c in preset.studies}
    sources = dict(pair.partition("=")[::2] for pair in arguments.data)
    if unknown := {*sources, *(arguments.studies or ())} - {*configs}:
        parser.error(f"The preset has the data sets {list(configs)}. Received: {min(unknown)}.")
    path = arguments.results or RESULTS_DIRECTORY / f"{arguments.preset}.json"
    directory = arguments.models / arguments.preset
    studies = [
        Study(
            configs[name],
            sources.get(name, name),
            arguments.corrupted,
            path,
            directory / name,
            arguments.seeds,
            arguments.grids,
        )
        for name in arguments.studies or configs
    ]
    for study in studies:
        study.check_settings()
    methods = preset.methods if arguments.methods is None else arguments.methods
    run_jobs(list_jobs(studies, methods), arguments.workers)

    stored = read_results(path)
    results = [
        tables.StudyResults(name, stored) for name in configs if f"{name}/settings" in stored
    ]
    sections = tables.format_sections(arguments.preset, results)
    print(*sections.values(), sep="\n\n")
    for page in arguments.pages:
        fill_page(page, sections)
    if arguments.charts:
        charts.plot_by_severity(results, arguments.charts / "by_severity.png")
        charts.plot_by_robustness(results, arguments.charts / "by_robustness.png")


if __name__ == "__main__":
    main()
