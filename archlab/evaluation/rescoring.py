"""Score a finished run again, directly or through prompts, after validating the data."""

from pathlib import Path

from archlab import build
from archlab.config.composition import Config
from archlab.data.corpus import prepare_split
from archlab.data.split import Split
from archlab.errors import InvalidInputError
from archlab.evaluation import scoring
from archlab.evaluation.prompting import answers
from archlab.evaluation.prompting.prompt import Prompt
from archlab.evaluation.prompting.questions import build_questions
from archlab.evaluation.scoring import Evaluation
from archlab.inference.loading import read_metadata
from archlab.inference.predictor import Predictor, Task, wrap_directory_errors


def prepare_evaluation_split(
    predictor: Predictor, config: Config, split_name: str, is_prompted: bool
) -> Split:
    source = build.build_source(config)
    if is_prompted and source.running:
        raise InvalidInputError(
            "Prompts need source-target pairs, not running text. Use data=table."
        )
    if is_prompted and source.canvas:
        raise InvalidInputError(
            "Prompts need text inputs, but this model takes images. Remove prompt.*."
        )
    split = prepare_split(source, predictor.tokenizer, build.build_objective(config), split_name)
    if split.tokenizer.size > predictor.model.design.vocabulary:
        raise InvalidInputError(
            f"objective={config['choices']['objective']} needs tokens that the model lacks."
        )
    return split


def check_evaluation_data(
    run_directory: Path,
    trained_config: Config,
    config: Config,
    split: Split,
    split_name: str,
    is_overridden: bool,
) -> None:
    """Raise `InvalidInputError` if `split` changed implicitly or overlaps the training data."""
    with wrap_directory_errors(run_directory):
        recorded_hash = read_metadata(run_directory)["identity"]["data"][split_name]
    if split.hashes[split_name] == recorded_hash:
        return
    if not is_overridden and recorded_hash is None:
        raise InvalidInputError(f"{run_directory} has no data of its own. Add data=OPTION.")
    if not is_overridden:
        raise InvalidInputError(
            f"The {split_name} data has changed since {run_directory} was trained. "
            f"To score the new data, name it: data.{split_name}=..."
        )
    has_same_files = config["data"].get("train", False) == trained_config["data"].get("train")
    if has_same_files and not build.build_source(config).has(split_name):
        raise InvalidInputError(
            f"These settings cut another {split_name} split from data.train, which "
            f"{run_directory} was trained on. Name held-out data: data.{split_name}=..."
        )


def evaluate_without_prompt(
    predictor: Predictor, config: Config, split: Split, split_name: str
) -> Evaluation:
    if build.get_embedder_options(config) != build.get_embedder_options(predictor.config):
        raise InvalidInputError(
            "These objective keys describe another model. For an embedding model, set only "
            "objective.score and objective.probe_examples."
        )
    build.check_objective(config, predictor.model)
    build.check_lengths(predictor.model, split, split_name)
    task = Task.from_splits(split).merge_lengths(predictor.task)
    return scoring.evaluate(Predictor(config, predictor.model, predictor.tokenizer, task), split)


def evaluate_with_prompt(
    predictor: Predictor, config: Config, split: Split, split_name: str, prompt: Prompt
) -> Evaluation:
    question_set = build_questions(build.build_source(config), split_name, prompt, config["seed"])
    if prompt.has_choices:
        return answers.evaluate_by_ranking(predictor, question_set)
    return answers.evaluate_by_generation(predictor, question_set, prompt.stop, split.bleu_tokenize)
