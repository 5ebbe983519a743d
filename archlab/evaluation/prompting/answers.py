"""Answer questions by ranking their choices or by generation, and score the answers."""

from dataclasses import replace
from itertools import takewhile

import numpy as np

from archlab.batch import Example
from archlab.errors import InvalidInputError
from archlab.evaluation import metrics
from archlab.evaluation.prompting.questions import Question
from archlab.evaluation.scoring import Evaluation, aggregate_scores
from archlab.inference.predictor import Predictor
from archlab.runs.storage import replace_line_breaks


def is_continuation_model(model: Predictor) -> bool:
    """Return whether the target continues the source text, instead of being a separate text."""
    return (
        model.model.design.markers.continues_source
        or not model.task.ends
        or bool(model.task.frame.writes)
    )


def tokenise_question(model: Predictor, question: Question) -> tuple[list[int], list[list[int]]]:
    """Return the context tokens common to all choices, and each choice's remaining tokens.

    A continuation is tokenised together with its context, as in training: in `A: no`, the space
    belongs to ` no`. A token that spans the boundary for any choice is scored for all of them.
    """
    encode = model.tokenizer.encode
    if not is_continuation_model(model):
        [context] = encode([question.context.rstrip()])
        return context, [[*ids, model.tokenizer.eos] for ids in encode(question.choices)]
    texts = [question.context + choice for choice in question.choices]
    context, *full_ids = encode([question.context.rstrip(" "), *texts])
    aligned = zip(context, *(ids[:-1] for ids in full_ids), strict=False)
    prefix_length = len([*takewhile(lambda tokens: len(set(tokens)) == 1, aligned)])
    return context[:prefix_length], [ids[prefix_length:] for ids in full_ids]


def build_example(model: Predictor, index: int, context: list[int], answer: list[int]) -> Example:
    try:
        return model.build_examples([context], [answer], index)[0]
    except InvalidInputError as error:  # too long; a prompt is never truncated
        remedy = " This includes the prompt: lower prompt.shots." * model.model.generates
        raise InvalidInputError(f"{error}{remedy}") from error


def evaluate_by_ranking(model: Predictor, questions: list[Question]) -> Evaluation:
    """Answer with the choice of highest log-probability: total, or per byte for
    `accuracy_per_byte`.
    """
    contexts, choices = [], []
    for index, question in enumerate(questions):
        context, choice_ids = tokenise_question(model, question)
        # Argmax would favour the first.
        if len({*map(tuple, choice_ids)}) < len({*question.choices}):
            raise InvalidInputError(
                f"The model's tokenizer cannot tell apart the choices of example {index + 1}, "
                f"{question.choices!s:.200}. Spell them otherwise, or use another model."
            )
        build_example(model, index, context, max(choice_ids, key=len))
        contexts += [context] * len(choice_ids)
        choices += choice_ids
    flat_log_p = iter(model.compute_log_probabilities(contexts, choices))
    log_probabilities = [[next(flat_log_p) for _ in question.choices] for question in questions]
    predictions, is_correct = [], []
    for question, log_p in zip(questions, log_probabilities, strict=True):
        byte_counts = [len(choice.encode()) for choice in question.choices]
        best = [question.choices[np.argmax(x)] for x in (log_p, np.divide(log_p, byte_counts))]
        predictions.append(best[0])
        is_correct.append([choice in question.answers for choice in best])
    correct = dict(
        zip(("accuracy", "accuracy_per_byte"), np.array(is_correct, float).T, strict=True)
    )
    summary = {name: float(column.mean()) for name, column in correct.items()}
    details = {
        "choices": [question.choices for question in questions],
        "log_probabilities": log_probabilities,
    }
    return Evaluation(summary, correct | details | build_columns(questions, predictions))


def evaluate_by_generation(
    model: Predictor, questions: list[Question], stop: str, tokenize: str
) -> Evaluation:
    """Answer with the text that the model generates before `stop` or its end token."""
    tokenizer, decoder = model.tokenizer, model.decoder
    # A space belongs to the answer's token.
    strip_chars = " " if is_continuation_model(model) else None
    contexts = tokenizer.encode([question.context.rstrip(strip_chars) for question in questions])
    examples = [build_example(model, index, ids, []) for index, ids in enumerate(contexts)]
    word_ids, stop_ids = tokenizer.encode(["a", f"a{stop}"])
    # `stop` is one token: use it as EOS.
    if is_continuation_model(model) and stop_ids[:-1] == word_ids:
        decoder = replace(decoder, eos=stop_ids[-1])
    references = [question.answers for question in questions]
    max_answer_length = max(
        map(len, tokenizer.encode([f" {a}{stop}" for answers in references for a in answers]))
    )
    limit = decoder.search.max_length or int(1.25 * max_answer_length) + 4
    outputs = decoder.generate(examples, [limit] * len(examples), range(len(examples)))
    answer_ids = [ids[: [*ids, tokenizer.eos].index(tokenizer.eos)] for ids in outputs]
    answer_ids = [model.task.frame.extract_infill(ids) for ids in answer_ids]
    full_texts = tokenizer.decode(answer_ids)
    texts = [text.split(stop)[0] if stop else text for text in full_texts]
    is_truncated = [
        a == b and c == d for a, b, c, d in zip(answer_ids, outputs, texts, full_texts, strict=True)
    ]
    texts = [replace_line_breaks(text).strip() for text in texts]
    statistics = metrics.compute_text_statistics(texts, references, tokenize)
    summary = aggregate_scores(statistics) | {
        "signatures": metrics.get_signatures(references, tokenize)
    }
    return Evaluation(
        summary, statistics | build_columns(questions, texts), {"cut_off": sum(is_truncated)}
    )


def build_columns(questions: list[Question], answers: list[str]) -> dict[str, list]:
    return {
        "source": [question.source for question in questions],
        "prompt": [question.context for question in questions],
        "references": [question.answers for question in questions],
        "hypothesis": [replace_line_breaks(answer) for answer in answers],
    }
