"""Convert a split's rows to questions, each with its prompt and, for ranking, its choices."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from archlab.data import rows
from archlab.data.cache import compute_code_digest
from archlab.data.sources import ColumnSource, FileSource, Row, Source, ensure_list
from archlab.errors import InvalidInputError
from archlab.evaluation.prompting.prompt import Prompt


@dataclass(frozen=True)
class Question:
    source: str
    answers: list[str]  # all are correct
    choices: list[str]
    context: str = ""


@dataclass(frozen=True, kw_only=True)
class MultipleChoiceSource(Source):
    """Encodes each row's choices in its target, so that holdout splitting works unchanged."""

    table: ColumnSource
    columns: tuple[str, ...]

    def has(self, split: str) -> bool:
        return self.table.has(split)

    def compute_fingerprint(self, split: str) -> object:
        return self.table.compute_fingerprint(split), compute_code_digest(self.table)

    def rows(self, split: str) -> Iterator[Row]:
        has_column_indices = isinstance(ensure_list(self.table.target)[0], int)  # no header row
        columns = [int(c) if has_column_indices and c.isdecimal() else c for c in self.columns]
        pairs = zip(self.table.rows(split), self.table.iterate_cells(split, columns), strict=True)
        for (source, targets), cells in pairs:
            choices = [text for cell in cells for text in cell or [""]]
            yield source, [json.dumps([targets, choices]) if targets[0].strip() else ""]


def build_questions(source: Source, split: str, prompt: Prompt, seed: int) -> list[Question]:
    """Return the questions of `split`, each with its few-shot context.

    Shots depend only on `seed` and the question's index, so every model gets the same ones.
    """
    if isinstance(source, FileSource) and source.has(split):  # hold out no training rows
        source = replace(source, val=getattr(source, split), test=getattr(source, split))
    if prompt.has_choices and isinstance(source, ColumnSource):  # conflicting rows stay separate
        source = replace(source, group=False)
    if prompt.columns:
        if not isinstance(source, ColumnSource):
            raise InvalidInputError(
                "prompt.columns needs data=table or data=hub. Use prompt.choices."
            )
        source = MultipleChoiceSource(table=source, columns=prompt.columns, holdout=source.holdout)
    split_rows = rows.load_split(source, split).rows
    split_questions = [
        q
        for i in range(len(split_rows.sources))
        for q in read_questions(split_rows, i, prompt, split)
    ]
    if prompt.has_choices and not source.has(split):  # a holdout split is grouped by source
        split_questions = [
            replace(q, answers=[answer]) for q in split_questions for answer in q.answers
        ]
    if not prompt.shots:
        return [
            replace(question, context=prompt.format_context(question.source))
            for question in split_questions
        ]
    train = rows.load_split(source, "train").rows
    scored_sources = {question.source.strip() for question in split_questions}
    pool = np.flatnonzero(
        [text.strip() not in scored_sources for text in train.sources.iterate_strings()]
    )
    if len(pool) < prompt.shots:
        raise InvalidInputError(
            f"prompt.shots={prompt.shots}, but data.train has {len(pool)} rows whose source is "
            f"not also in the {split} split."
        )

    def sample_shots(index: int) -> Iterator[tuple[str, str]]:
        for i in np.random.default_rng([seed, index]).choice(pool, prompt.shots, replace=False):
            shot = read_questions(train, int(i), prompt, "train")[0]
            yield shot.source, shot.answers[0]

    return [
        replace(q, context=prompt.format_context(q.source, sample_shots(n)))
        for n, q in enumerate(split_questions)
    ]


def read_questions(stored: rows.TextExamples, i: int, prompt: Prompt, split: str) -> list[Question]:
    """Return the questions of example `i`: one for each set of choices that its source has."""
    [source] = stored.sources[i : i + 1].to_strings()
    targets = stored.references[stored.bounds[i] : stored.bounds[i + 1]].to_strings()
    if not prompt.has_choices:
        return [Question(source, targets, [])]
    choice_sets = [(targets, list(prompt.choices))]
    if prompt.columns:
        choice_sets = [json.loads(target) if target else ([""], []) for target in targets]
    parsed = []
    for set_targets, texts in choice_sets:
        choices = [text.strip() for text in texts]
        labels = [label.strip() for label in prompt.labels] or choices
        choice_by_label = {
            label: text for label, text in zip(labels, choices, strict=False) if text
        }
        if unknown := [target for target in set_targets if target.strip() not in choice_by_label]:
            raise InvalidInputError(
                f"Example {i + 1} of data.{split} has the target {unknown[0]!r:.80}, "
                f"which is none of {[*choice_by_label]!s:.200}. "
                "prompt.labels lists the target value of each choice."
            )
        answers = [choice_by_label[target.strip()] for target in set_targets]
        parsed.append(Question(source, answers, [text for text in choices if text]))
    return parsed
