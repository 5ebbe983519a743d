"""Compare runs, sweeps and studies.

    python -m archlab.report DIR... [out=DIR] [metric=NAME] [baseline=ARM]

Finds the runs in and below each DIR, pools those that differ only in their seed, and writes
report.html, report.md, report.tex, report.csv and figures/.

  out=DIR       where to write; by default, the first DIR
  metric=NAME   the test score that verdicts are based on: bleu, chrf, exact_match, rouge1, rouge2,
                rougeL, accuracy, nll, bits_per_byte, recall1, recall5, recall10, probe_accuracy or
                log_rank; by default the study's, or exact_match for generated tasks, bits_per_byte
                for language models, recall1 or probe_accuracy for vectors and bleu for the rest
  baseline=ARM  test each arm against this one only
"""

import sys
from pathlib import Path

from archlab.cli import command, extract_options, parse_directories
from archlab.studies.reports.reporting import report

OPTIONS = ("out", "metric", "baseline")


@command
def main() -> None:
    options, arguments = extract_options(sys.argv[1:], *OPTIONS)
    directories = parse_directories(arguments, *OPTIONS)
    output_directory = Path(options.get("out") or directories[0]).expanduser()
    report(directories, output_directory, options.get("metric"), options.get("baseline"))


if __name__ == "__main__":
    main()
