"""Write one output line for each input line, in order.

  python -m archlab.generate run=DIR input=FILE output=FILE decode=beam decode.beams=5

run=DIR           a finished run's directory, an export's, or hf:NAME
input=, output=   files; standard input and output by default. For an image model,
                  each input line is a path, relative to the working directory
encoding=NAME     of the input (utf-8); the output is UTF-8
decode=OPTION     greedy, sample or beam, and any decode.KEY; the run's own by default
seed=N            for sampling
device=NAME       auto, cpu or gpu
provider=NAME     for ONNX graphs: cpu, cuda or tensorrt
trust=true        let the run's config name code outside archlab
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from archlab.cli import check_argument_keys, command, extract_options, parse_flag
from archlab.config.composition import DECODING_KEYS
from archlab.errors import InvalidInputError
from archlab.runs.storage import replace_line_breaks, write_atomically

KEYS = "run", "input", "output", "encoding", "device", "provider", "trust"
MAX_CHUNK_LINES = 2048  # read ahead, so that batches can group lines of similar length
MAX_CHUNK_CHARACTERS = 1_000_000


def iterate_chunks(lines: Iterable[str], max_lines: int) -> Iterator[list[str]]:
    chunk, character_count = [], 0
    for line in lines:
        chunk.append(line)
        character_count += len(line)
        if len(chunk) == max_lines or character_count >= MAX_CHUNK_CHARACTERS:
            yield chunk
            chunk, character_count = [], 0
    yield chunk


@command
def main() -> None:
    options, overrides = extract_options(sys.argv[1:], *KEYS)
    check_argument_keys(overrides, *KEYS, *DECODING_KEYS)
    if "run" not in options:
        raise InvalidInputError("Name the run's directory: run=DIR. See --help.")
    from archlab import load
    from archlab.data.files import read_lines
    from archlab.runtime import hardware

    hardware.keep_freed_memory()
    device, trust = options.get("device", "auto"), parse_flag(options, "trust")
    model = load(
        options["run"], *overrides, device=device, trust=trust, provider=options.get("provider")
    )
    model.build_examples([], [])  # reject an encoder before blocking on input
    input_path = Path(options["input"]).expanduser() if "input" in options else None
    inputs = read_lines(input_path, options.get("encoding", "utf-8"), key="encoding")
    max_lines = 1 if input_path is None and sys.stdin.isatty() else MAX_CHUNK_LINES
    with ExitStack() as stack:
        output = sys.stdout.buffer
        if "output" in options:
            path = Path(options["output"]).expanduser()
            if input_path and path.exists() and path.samefile(input_path):
                raise InvalidInputError(f"output={path} is the input file. Choose another.")
            if path.is_file() or not path.exists():  # keep the old output until this completes
                path.parent.mkdir(parents=True, exist_ok=True)
                path = stack.enter_context(write_atomically(path.resolve()))
            output = stack.enter_context(path.open("wb"))
        line_count = 0
        for chunk in iterate_chunks(inputs, max_lines):
            output.writelines(
                f"{replace_line_breaks(text)}\n".encode()
                for text in model.generate(chunk, line_count)
            )
            output.flush()
            line_count += len(chunk)
    if model.cut_off:
        print(f"{model.cut_off} outputs were cut off; raise decode.max_length.", file=sys.stderr)


if __name__ == "__main__":
    main()
