"""Beam search with length normalisation."""

from dataclasses import dataclass

import torch

from archlab.decoding.search import DecodingRequest, Search, select_active_rows, select_top_k
from archlab.decoding.steps import Steps
from archlab.errors import check_range


@dataclass(frozen=True)
class Beam(Search):
    """Maximises log-probability / (generated tokens) ** `length_penalty`.

    An example is complete when it has `beams` finished hypotheses, and no active hypothesis scores
    higher at its current length than the worst of them.
    """

    beams: int = 5  # type: ignore[misc]
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("decode.beams", self.beams, minimum=1, maximum=1000)

    def __call__(self, steps: Steps, request: DecodingRequest) -> list[list[int]]:
        k, limits = self.beams, request.limits
        example_count, max_steps, device = len(limits), int(limits.max()), limits.device
        outputs, lengths = limits.new_zeros(example_count, max_steps), torch.zeros_like(limits)
        prompt_lengths = (request.prompts >= 0).sum(1)
        rows = torch.arange(example_count, device=device)
        # Normalised, best first.
        finished = torch.full((example_count, k), -torch.inf, device=device)
        scores = finished.index_fill(1, rows[:1], 0)  # of active beams; initially only one
        sequences = request.start_tokens[:, None, None].repeat(1, k, 1)
        for step in range(max_steps):
            logits = steps(sequences[..., -1])
            log_p = self.apply_repetition_penalty(
                torch.log_softmax(logits, -1, out=logits), sequences[..., 1:]
            )
            totals = request.constrain_scores(log_p, rows, step).add_(scores[..., None])
            # At most k candidates end with EOS, so 2k always leave k to continue.
            totals, candidates = select_top_k(totals.flatten(1), 2 * k)
            parents, tokens = candidates // log_p.shape[-1], candidates % log_p.shape[-1]
            sequences = torch.cat(
                [sequences.take_along_dim(parents[..., None], 1), tokens[..., None]], 2
            )
            is_finished = request.is_eos(tokens) | (limits[rows, None] == step + 1)
            generated_counts = (step + 1 - prompt_lengths[rows, None]).clamp(min=1)
            length_norm = generated_counts ** float(self.length_penalty)

            final_scores = (totals / length_norm).masked_fill(~is_finished, -torch.inf)[:, :k]
            best_score, best_beam = final_scores.max(1)
            improved = (best_score > finished[:, 0]).nonzero()[:, 0]
            outputs[rows[improved], : step + 1] = sequences[improved, best_beam[improved], 1:]
            lengths[rows[improved]] = step + 1
            finished = torch.cat([finished, final_scores], 1).topk(k).values

            scores, continued = totals.masked_fill(is_finished, -torch.inf).topk(k)
            sequences = sequences.take_along_dim(continued[..., None], 1)
            steps.reorder(parents.gather(1, continued))
            can_improve = scores[:, 0] / length_norm[:, 0] > finished[:, -1]
            scores = scores.masked_fill(~can_improve[:, None], -torch.inf)
            if (active_rows := select_active_rows(can_improve)) is not None:
                if not len(active_rows):
                    break
                rows, scores, finished, sequences = (
                    x[active_rows] for x in (rows, scores, finished, sequences)
                )
                steps.keep(active_rows)
        return [row[:n] for row, n in zip(outputs.tolist(), lengths.tolist(), strict=True)]
