"""Time finished runs, sequentially, for a report's table of serving costs.

  python -m archlab.speed DIR... threads=4

Each DIR is a run, a study, or a directory of them. Every run decodes its own test data with its own
search, and its times go into serving.json. Use an idle machine, and then run archlab.report again.

device=NAME   cpu (the default) or gpu
threads=N     by default, PyTorch's thread count
examples=N    how many are decoded one at a time, for latency (100)
batch=N       how many are decoded at once, for throughput (64)
data.test=    where the runs' test data is, if it has moved
trust=true    let the runs' configs name code outside archlab
"""

import sys

from archlab.cli import (
    command,
    extract_options,
    parse_directories,
    parse_flag,
    split_data_overrides,
)
from archlab.errors import ExecutionError, InvalidInputError

SETTINGS = "device", "threads", "examples", "batch"


@command
def main() -> None:
    options, arguments = extract_options(sys.argv[1:], *SETTINGS, "trust")
    data_overrides, arguments = split_data_overrides(arguments)
    directories = parse_directories(arguments, *SETTINGS, "trust")
    trust = parse_flag(options, "trust")
    settings = {k: int(v) if v.isdecimal() else v for k, v in options.items() if k in SETTINGS}

    from archlab.config.instantiation import bind_arguments
    from archlab.deploy.serving import ServingBenchmark
    from archlab.runtime import hardware
    from archlab.studies.reports.arms import find
    from archlab.studies.reports.reporting import print_serving_table

    hardware.keep_freed_memory()
    benchmark = bind_arguments(ServingBenchmark, "", settings)()
    runs = [run for arm in find(directories).arms for run in arm.finished]
    if not runs:
        raise InvalidInputError(
            "No run in these directories has finished, so there is no model to time."
        )
    runs.sort(key=lambda run: run.seed)  # so that drift in machine speed affects all arms equally
    failures = benchmark.benchmark_runs([run.folder for run in runs], trust, data_overrides)
    print_serving_table(directories)
    if failures:
        raise ExecutionError("\n  ".join(["These runs were not timed:", *failures.values()]))


if __name__ == "__main__":
    main()
