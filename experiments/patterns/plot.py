"""Plot test NLL against training FLOPs, from the report.csv beside this file."""

import math
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

DIRECTORY = Path(__file__).parent
CHANCE_NLL = 8 * math.log(8) / 9  # eight values out of eight, then the end token
LABEL_OFFSETS = {"window": (-22, 7), "longformer": (0, 7), "bigbird": (7, -10), "reformer": (7, 0)}

arms = pd.read_csv(DIRECTORY / "report.csv", index_col="arm")
figure = Figure((6.4, 3.6), layout="constrained")
ax = figure.subplots()
ax.axhline(CHANCE_NLL, color="0.6", linestyle=":", linewidth=1)
ax.annotate("guessing", (500, CHANCE_NLL), (0, 4), textcoords="offset points", color="0.4")
for name, arm in arms.iterrows():
    x, y = arm["train_flops"] / 1e9, arm["test.nll"]
    colour = "C1" if name.startswith("enc-dec") else "C0"
    ax.errorbar(x, y, arm["test.nll.high"] - y, fmt="o", color=colour, markersize=4)
    ax.annotate(name, (x, y), LABEL_OFFSETS.get(name, (-14, 7)), textcoords="offset points", size=8)
ax.set(
    xlabel="Training GFLOPs", ylabel="Test NLL, nats per token", xlim=(310, 530), ylim=(-0.1, 2.1)
)
ax.set_title("Recall over 256 tokens: prefix decoders (blue), encoder-decoders (orange)", size=10)
ax.spines[["top", "right"]].set_visible(False)
figure.savefig(DIRECTORY / "cost.svg", metadata={"Date": None})
