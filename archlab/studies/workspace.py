"""Build a study's W&B workspace, with seeds grouped by arm."""

from pathlib import Path
from typing import Any

from archlab.errors import InvalidInputError, import_optional
from archlab.studies.reports.arms import find
from archlab.studies.reports.runs import Arm, group_by
from archlab.training.wandb import (
    SCOPED_METRICS,
    format_group_name,
    format_scoped_key,
    import_wandb,
)

AXES = ("tokens", "flops", "seconds")
COSTS = ("parameters", "train_flops", "train_seconds")


def get_panel_titles(key: str, arms: list[Arm]) -> dict[str, str]:
    """Map the logged name of `key` to a panel title, for each group of comparable `arms`."""

    def get_logged_key(arm: Arm) -> str:
        run = arm.finished[0]
        return format_scoped_key(key, run.config["objective"], run.get_hashes("data"))

    if key not in SCOPED_METRICS:
        return {key: key}
    scored = [arm for arm in arms if arm.finished]
    if not key.startswith("train/"):
        scored = [arm for arm in scored if arm.get_mean(key.replace("/", ".")) is not None]
    if len(groups := group_by(scored, get_logged_key)) == 1:
        return {key: key}
    return {
        get_logged_key(group[0]): f"{key} ({', '.join(arm.name for arm in group)})"
        for group in groups
    }


def build_workspace(directory: Path, entity: str, project: str) -> Any:
    """Build the workspace of the study in `directory` offline. Its `save` method uploads it."""
    if not (directory / "study.json").is_file():
        raise InvalidInputError(
            f"study={directory} is not a study's directory: it has no study.json."
        )
    study = find([directory])
    name, is_tuned = format_group_name(str(study.name)), any(arm.tuning for arm in study.arms)
    # Runs that the study has dropped, as after an edit of the code, are still in its group.
    current = {run.folder for arm in study.arms for run in arm.runs}
    stale_ids = [
        f.read_text() for f in directory.glob("runs/*/wandb/id") if f.parents[1] not in current
    ]
    import_wandb()
    ws = import_optional("wandb_workspaces.workspaces", "wandb")
    wr = import_optional("wandb_workspaces.reports.v2", "wandb")
    grouping = {"groupby": "arm", "groupby_aggfunc": "mean", "groupby_rangefunc": "minmax"}
    metrics = [study.metric] if study.metric else ["bits_per_byte", "recall1", "probe_accuracy"]
    filters = [ws.Metric("Group") == name] + [ws.Metric("ID").notin(stale_ids)] * bool(stale_ids)

    def list_panels(*keys: str) -> list[tuple[str, str]]:
        """Return (key, title) pairs, or the first of `keys` if no run has finished."""
        key_titles = [panel for key in keys for panel in get_panel_titles(key, study.arms).items()]
        return key_titles or [(keys[0], keys[0])]

    def build_line_plots(x: str, *keys: str) -> list[Any]:
        return [
            wr.LinePlot(title=f"{title} against {x}", x=x, y=[y], log_y=True, **grouping)
            for y, title in list_panels(*keys)
        ]

    def build_bar_plots(*keys: str) -> list[Any]:
        return [
            wr.BarPlot(title=title, metrics=[key], **grouping) for key, title in list_panels(*keys)
        ]

    def build_tables(*names: str) -> list[Any]:
        return [wr.WeavePanelSummaryTable(table_name=table) for table in names]

    scores, losses = [f"test/{metric}" for metric in metrics], ("val/bits_per_byte", "val/log_rank")
    sections = {
        "Results": [
            *build_bar_plots(*scores),
            *build_tables("results", "differences", *["tuning"] * is_tuned),
        ],
        "Validation": [panel for axis in AXES for panel in build_line_plots(axis, *losses)],
        "Training": build_line_plots("tokens", "train/loss")
        + build_line_plots("tokens", "grad_norm/total", "lr"),
        "Quality against cost": [
            wr.ScatterPlot(
                title=f"{title} against {key}", x=wr.SummaryMetric(key), y=wr.SummaryMetric(score)
            )
            for score, title in list_panels(*scores)
            for key in COSTS
        ],
        "Cost": build_bar_plots(*COSTS, "tokens_per_second", "peak_memory_bytes"),
        "Samples": build_tables("samples"),
    }
    return ws.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[ws.Section(title, panels, is_open=True) for title, panels in sections.items()],
        runset_settings=ws.RunsetSettings(filters=ws.And(*filters), groupby=[ws.Config("arm")]),
    )
