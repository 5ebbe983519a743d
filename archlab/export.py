"""Write a model that runs without archlab, once it has been checked against PyTorch.

  python -m archlab.export run=DIR format=onnx out=DIR

run=DIR           a finished run's directory, which is not modified, or hf:NAME
format=NAME       onnx (the default), pt2 (torch.export) or aoti (AOTInductor; needs a C++ compiler)
out=DIR           a new or empty directory; generate and evaluate take it as run=DIR
provider=NAME     for onnx: cpu (the default), cuda or tensorrt. The check runs on it
trust=true        let the run's config name code outside archlab
"""

import sys
from pathlib import Path

from archlab.cli import check_argument_keys, command, extract_options, parse_flag
from archlab.errors import InvalidInputError

KEYS = "run", "format", "out", "provider", "trust"


@command
def main() -> None:
    options, remaining = extract_options(sys.argv[1:], *KEYS)
    check_argument_keys(remaining, *KEYS)
    if remaining:
        raise InvalidInputError(
            f"{remaining[0]} is not one of {', '.join(f'{k}=' for k in KEYS)}. See --help."
        )
    if not options.get("run") or not options.get("out"):
        raise InvalidInputError(
            "Name the run's directory and a new one: run=DIR out=DIR. See --help."
        )
    from archlab.deploy.exporting import export_model

    output_directory, format = Path(options["out"]).expanduser(), options.get("format", "onnx")
    metadata = export_model(
        options["run"],
        format,
        output_directory,
        options.get("provider", "cpu"),
        parse_flag(options, "trust"),
    )
    megabytes = sum(path.stat().st_size for path in output_directory.iterdir()) / 1e6
    print(f"Wrote {output_directory} ({format}, {megabytes:.1f} MB).")
    if metadata["error"] is None:
        print("Its graphs are copies of the run's, which were checked before they were rounded.")
    else:
        print(f"Its logits are PyTorch's to within {metadata['error']:.1g} of the largest.")


if __name__ == "__main__":
    main()
