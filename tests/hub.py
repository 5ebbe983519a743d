"""Small Hugging Face models with random weights, saved as `transformers` saves them."""

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

transformers = pytest.importorskip("transformers")

TEXTS = ["the cat sat on the mat", "a dog", "no rain in Spain stays on the plain, yes?", "so"]
SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<mask>"]
VOCABULARY_SIZE = 290  # slightly larger than the tokenizer's
TOKEN_IDS = {"vocab_size": VOCABULARY_SIZE, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
COMMON_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 40,
}
T5 = {"d_model": 32, "d_kv": 12, "num_heads": 3, "d_ff": 40, "num_layers": 3}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
T5 |= {"num_decoder_layers": 2, "decoder_start_token_id": 1}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "max_position_embeddings": 64}
BART |= {f"{s}_{k}": 4 for s in ("encoder", "decoder") for k in ("attention_heads", "ffn_dim")}
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128, "layer_norm_epsilon": 0.01}
UNTIED = {"tie_word_embeddings": False}

# The class name, its config, and its tokenizer's special token template.
MODEL_SPECS = {
    "gpt2": ("GPT2LMHeadModel", GPT2, "$A"),
    "gpt2-relu": ("GPT2LMHeadModel", GPT2 | UNTIED | {"activation_function": "relu"}, "$A"),
    "llama": (
        "LlamaForCausalLM",
        COMMON_SIZES
        | {"num_key_value_heads": 2, "head_dim": 12, "rope_theta": 50.0, "rms_norm_eps": 0.01},
        "<s> $A",
    ),
    "llama-bias": (
        "LlamaForCausalLM",
        COMMON_SIZES | {"attention_bias": True, "mlp_bias": True},
        "$A",
    ),
    "t5": ("T5ForConditionalGeneration", T5, "$A </s>"),
    "t5-1.1": (
        "T5ForConditionalGeneration",
        T5 | UNTIED | {"feed_forward_proj": "gated-gelu"},
        "$A </s>",
    ),
    "bart": ("BartForConditionalGeneration", BART, "<s> $A </s>"),
    "bart-forced": ("BartForConditionalGeneration", BART, "<s> $A </s>"),
    "bert": ("BertForMaskedLM", COMMON_SIZES, "<s> $A </s>"),
    "bert-untied": ("BertForMaskedLM", COMMON_SIZES | UNTIED, "<s> $A </s>"),
}


def save_model(kind, directory, **save_options):
    """Create the model `kind` and its tokenizer, save them to `directory` and return them."""
    class_name, settings, template = MODEL_SPECS[kind]
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE - 3,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator(TEXTS, trainer)
    backend.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    cls = getattr(transformers, class_name)
    model = cls(cls.config_class(**TOKEN_IDS, **settings)).eval()
    if kind == "t5-1.1":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    if kind == "bart-forced":
        model.generation_config.forced_bos_token_id = 0
    torch.manual_seed(0)
    for key, p in model.named_parameters():
        noise = torch.randn_like(p)
        p.data = noise / 4 if p.ndim > 1 else noise / 4 + key.endswith("weight")
    model.save_pretrained(directory, **save_options)
    backend.save(str(directory / "tokenizer.json"))
    return model, transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def get_decoder_start_tokens(model):
    """Return the tokens that precede the target in an encoder-decoder's decoder input."""
    forced_bos = model.generation_config.forced_bos_token_id
    return [model.config.decoder_start_token_id, *([] if forced_bos is None else [forced_bos])]


@torch.no_grad()
def compute_logits(model, source, target):
    """Return the logits for each token of `target`. `source` includes its special tokens."""
    if model.config.is_encoder_decoder:
        decoder_input_ids = torch.tensor([get_decoder_start_tokens(model) + target[:-1]])
        return model(torch.tensor([source]), decoder_input_ids=decoder_input_ids).logits[
            0, -len(target) :
        ]
    return model(torch.tensor([source + target[:-1]])).logits[0, -len(target) :]


def compute_log_probability(model, source, target):
    return (
        compute_logits(model, source, target)
        .log_softmax(-1)[range(len(target)), target]
        .sum()
        .item()
    )


def generate_tokens(model, source, max_length, beams=1):
    """Run greedy or beam search, ignoring the search settings in generation_config.json."""
    original_config, decoder_inputs = model.generation_config, {}
    if model.config.is_encoder_decoder:
        decoder_inputs = {"decoder_input_ids": torch.tensor([get_decoder_start_tokens(model)])}
    keys = "eos_token_id", "pad_token_id", "decoder_start_token_id"
    model.generation_config = transformers.GenerationConfig(
        **{k: getattr(original_config, k) for k in keys}
    )
    ids = torch.tensor([source])
    [output] = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_length,
        num_beams=beams,
        **decoder_inputs,
    )
    model.generation_config = original_config
    tokens = output.tolist()[len(get_decoder_start_tokens(model) if decoder_inputs else source) :]
    return tokens[: [*tokens, original_config.eos_token_id].index(original_config.eos_token_id)]
