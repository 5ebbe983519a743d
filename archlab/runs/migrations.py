"""All knowledge of directories that earlier releases wrote.

The functions convert what was read and write nothing. A run without provenance.json gains one
once a training command has reproduced its recorded steps and scores.
"""

import base64
import copy
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from archlab.config.composition import Config, read_builtin_yaml, select_result_keys

# Each key and group added since 0.1.0, with the value that keeps an earlier run as it was.
# These never follow a change of the defaults in conf/.
ADDED_GROUPS = {
    "pattern": ("full", "archlab.model.patterns.pattern.Pattern"),
    "stack": ("plain", "archlab.model.stack.Stack"),
    "memory": ("none", "archlab.model.memory.memory.Memory"),
    "vision": ("none", "archlab.model.vision.vision.Vision"),
}
ADDED_KEYS: Config = {
    "choices": {"preset": None} | {group: option for group, (option, _) in ADDED_GROUPS.items()},
    **{group: {"_target_": target} for group, (_, target) in ADDED_GROUPS.items()},
    "init": None,
    "size": {"head_width": None},
    "model": {"embedding_norm": False, "norm_eps": None, "head": "plain", "pruned": None},
    "tokens": {"before": [], "after": [], "start": None, "vocabulary": None},
    "distill": {"teacher": None, "soft": 0.5, "temperature": 1.0, "hidden": 0.0, "trust": False},
    "batch": {"consecutive": False},
    "validation": {"average": None},
}


def migrate_config(stored: Config) -> Config:
    """Return a copy of a run's config with each group and key that is newer than the run.

    A key that a checkout has added to conf/config.yaml, and not to `ADDED_KEYS`, gets its default.
    """
    config = copy.deepcopy(stored)
    root_defaults = {
        key: value for key, value in read_builtin_yaml("config").items() if key != "defaults"
    }
    for name, added in copy.deepcopy([*ADDED_KEYS.items(), *root_defaults.items()]):
        section = config.setdefault(name, added)
        if isinstance(section, dict) and isinstance(added, dict):
            section |= {key: value for key, value in added.items() if key not in section}
    return config


def migrate_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return a run's result with each key that is newer than the run and can be derived."""
    if "parameters" in result:  # all were active in 0.1.0
        return {"active_parameters": result["parameters"]} | result
    return result


def compute_checkpoint_fingerprint(config: Config, identity: Mapping[str, Any]) -> str:
    """Return what 0.3.1 marked checkpoints with, from config.yaml and the result's `identity`."""
    locations = ["init", "distill.teacher"]
    locations += ["tokenizer.name", "tokenizer.revision"] if config.get("init") else []
    settings = {
        key: value for key, value in select_result_keys(config).items() if key not in locations
    }
    hashes = {key: value for key, value in identity.items() if key != "files"}
    return hashlib.sha256(json.dumps([settings, hashes], sort_keys=True).encode()).hexdigest()[:8]


def get_module_syntax_hashes(result: Mapping[str, Any]) -> dict[str, str]:
    """Return the `syntax.hash_module` of each selected class's module, recorded up to 0.3.1."""
    identity = result.get("identity", {})
    return {} if "fingerprint" in identity else identity.get("code", {})


def has_repeatable_dropout(result: Mapping[str, Any]) -> bool:
    """Return whether this code draws the dropout masks that a run's first steps had.

    Masks changed in each release up to 0.3.1. They depend on the device and on compilation too,
    which the result records only for the last attempt.
    """
    is_recent = (
        "fingerprint" in result["identity"] or result.get("versions", {}).get("archlab") == "0.3.1"
    )
    is_cpu = not str(result.get("hardware", {}).get("device")).startswith(
        ("NVIDIA", "Tesla", "Quadro")
    )
    return (
        is_recent and is_cpu and result.get("resumed_from_step") == 0 and not result.get("compiled")
    )


def is_unprobed_result(result: Mapping[str, Any]) -> bool:
    """Return whether the flat `result` is of a run that was trained before probes existed."""
    return "identity.fingerprint" not in result


def list_study_overrides(study: Mapping[str, Any]) -> Iterator[tuple[str, list[str], int]]:
    """For each run in study.json, yield its path, its arm's overrides and its stage.

    The last stage is 0, and its pretraining 1. Up to 0.3.1 a run did not record its overrides.
    """
    for arm in study["arms"]:
        solved = [f"{key}={value}" for key, value in arm["solved"].items()]
        overrides = [*study["base"].values(), *arm["overrides"], *solved, "seed=0"]
        overrides += [f"optim.lr={arm['lr']}"] * bool(arm["tuning"])
        for entry in (*arm["tuning"], *arm["runs"]):
            paths = [entry["run"], *reversed(entry.get("pretraining", []))]
            yield from ((path, overrides, stage) for stage, path in enumerate(paths))


def find_legacy_outputs(directory: Path, kind: str) -> list[str]:
    """Return the files that archlab 0.3.1 or earlier wrote in `directory`, without a manifest.

    They may have been edited since. The files that identify the others come last, so that the
    remainder is still recognised after an interrupted backup.
    """

    def is_regular(name: str) -> bool:
        return (directory / name).is_file() and not (directory / name).is_symlink()

    def read_bytes(name: str) -> bytes:
        return (directory / name).read_bytes() if is_regular(name) else b""

    names = []
    if kind == "evaluation" and all(
        k in read_bytes("scores.json") for k in (b'"examples"', b'"decode"')
    ):
        names = ["test.hyp", "test.parquet", "scores.json"]
    if kind == "report" and any(map(is_regular, ("report-runs.csv", "report-differences.csv"))):
        markdown, html = read_bytes("report.md"), read_bytes("report.html")
        for svg in (
            [] if (directory / "figures").is_symlink() else sorted(directory.glob("figures/*.svg"))
        ):
            stem = f"figures/{svg.stem}"
            image = base64.b64encode(read_bytes(f"{stem}.svg"))
            if (
                os.fsencode(f"![{svg.stem}]({stem}.svg)") in markdown
                or b'base64,%b"' % image in html
            ):
                names += [f"{stem}.pdf", f"{stem}.svg"]
        names += ["report.html", "report.md", "report.tex", "report.csv"]
        names += ["report-runs.csv", "report-differences.csv"]
    return [*filter(is_regular, names)]
