"""The state dict adapter of each Hugging Face model type: preset, config keys and weight names."""

from archlab.pretrained.mapping import (
    StateDictAdapter,
    concatenate_rules,
    read_interleaved,
    read_tied,
    read_transposed,
    read_unscaled,
    read_with_fallback,
)

TANH_GELU_NAMES = "gelu_new", "gelu_pytorch_tanh", "gelu_fast"
ACTIVATIONS = {"relu": "relu", "gelu": "gelu"} | dict.fromkeys(TANH_GELU_NAMES, "gelu-tanh")

GPT2 = StateDictAdapter(
    preset="gpt2",
    defaults={"n_inner": None, "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new"},
    required_values={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
        "is_causal": True,
    },
    derived_values={
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    },
    ffn=("activation_function", ACTIVATIONS),
    settings={
        "size.width": "n_embd",
        "size.depth": "n_layer",
        "size.heads": "n_head",
        "size.ffn": lambda c: c["n_inner"] or 4 * c["n_embd"],
        "position.max_length": "n_positions",
        "model.norm_eps": "layer_norm_epsilon",
        "tokens.start": lambda c: [],
    },
    prefix="transformer.",
    weights={
        "embedding": "wte",
        "unembedding": "lm_head",
        "position": "wpe",
        "self.norm": "h.{n}.ln_1",
        "self.qkv": read_transposed("h.{n}.attn.c_attn"),
        "self.out": read_transposed("h.{n}.attn.c_proj"),
        "ffn.norm": "h.{n}.ln_2",
        "ffn.up": read_transposed("h.{n}.mlp.c_fc"),
        "ffn.down": read_transposed("h.{n}.mlp.c_proj"),
        "final": "ln_f",
    },
    unused_pattern=r"h\.\d+\.attn\.(masked_)?bias",
)

LLAMA = StateDictAdapter(
    preset="llama",
    defaults={
        **dict.fromkeys(["num_key_value_heads", "head_dim"]),
        **dict.fromkeys(["attention_bias", "mlp_bias", "tie_word_embeddings"], False),
        **{"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0},
    },
    required_values={
        "rope_scaling": None,
        "rope_parameters.rope_type": "default",
        "rope_parameters.type": "default",
        "is_causal": True,
    },
    derived_values={"mlp_bias": "attention_bias"},
    ffn=(
        "hidden_act",
        {"silu": "swiglu", "swish": "swiglu"} | dict.fromkeys(TANH_GELU_NAMES, "geglu"),
    ),
    settings={
        "size.width": "hidden_size",
        "size.depth": "num_hidden_layers",
        "size.heads": "num_attention_heads",
        "size.kv_heads": "num_key_value_heads",
        "size.head_width": "head_dim",
        "size.ffn": "intermediate_size",
        "position.base": lambda c: c.get("rope_parameters.rope_theta", c["rope_theta"]),
        "model.bias": "attention_bias",
        "model.norm_eps": "rms_norm_eps",
        "tokens.start": lambda c: [],
    },
    prefix="model.",
    weights={
        "embedding": "embed_tokens",
        "unembedding": "lm_head",
        "self.norm": "layers.{n}.input_layernorm",
        "self.qkv": concatenate_rules(
            read_interleaved("layers.{n}.self_attn.q_proj"),
            read_interleaved("layers.{n}.self_attn.k_proj"),
            "layers.{n}.self_attn.v_proj",
        ),
        "self.out": "layers.{n}.self_attn.o_proj",
        "ffn.norm": "layers.{n}.post_attention_layernorm",
        "ffn.up": concatenate_rules("layers.{n}.mlp.gate_proj", "layers.{n}.mlp.up_proj"),
        "ffn.down": "layers.{n}.mlp.down_proj",
        "final": "norm",
    },
    unused_pattern=r".*\.rotary_emb\.inv_freq",
)

LAYER = "{stack}.block.{n}.layer.{i}."
SELF_ATTENTION = LAYER + "SelfAttention."
CROSS_ATTENTION = LAYER + "EncDecAttention."
DENSE = LAYER + "DenseReluDense."
T5 = StateDictAdapter(
    preset="t5",
    defaults={
        **{"num_decoder_layers": None, "feed_forward_proj": "relu", "layer_norm_epsilon": 1e-6},
        **{"relative_attention_max_distance": 128, "decoder_start_token_id": 0},
    },
    required_values={},
    derived_values={
        "hidden_size": "d_model",
        "num_hidden_layers": "num_layers",
        "num_attention_heads": "num_heads",
        "head_dim": "d_kv",
        "is_gated_act": lambda c: c["feed_forward_proj"].startswith("gated-"),
        "dense_act_fn": lambda c: (
            "gelu_new" if (name := c["feed_forward_proj"]) == "gated-gelu" else name.split("-")[-1]
        ),
    },
    ffn=(
        "feed_forward_proj",
        ACTIVATIONS | {"gated-gelu": "geglu", "gated-gelu_new": "geglu", "gated-silu": "swiglu"},
    ),
    settings={
        "size.width": "d_model",
        "size.depth": lambda c: c["num_layers"] + (c["num_decoder_layers"] or c["num_layers"]),
        "arch.encoder_depth": "num_layers",
        "size.heads": "num_heads",
        "size.head_width": "d_kv",
        "size.ffn": "d_ff",
        "position.buckets": "relative_attention_num_buckets",
        "position.max_distance": "relative_attention_max_distance",
        "model.norm_eps": "layer_norm_epsilon",
        "model.head": lambda c: (
            "scaled" if c.get("scale_decoder_outputs", c["tie_word_embeddings"]) else "plain"
        ),
        "tokens.start": lambda c: [c["decoder_start_token_id"]],
    },
    weights={
        "embedding": read_tied("shared", "encoder.embed_tokens", "decoder.embed_tokens"),
        "unembedding": "lm_head",
        "position": "{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        **dict.fromkeys(["self.norm", "cross.norm", "ffn.norm"], LAYER + "layer_norm"),
        "self.qkv": concatenate_rules(
            read_unscaled(SELF_ATTENTION + "q"), SELF_ATTENTION + "k", SELF_ATTENTION + "v"
        ),
        "self.out": SELF_ATTENTION + "o",
        "cross.q": read_unscaled(CROSS_ATTENTION + "q"),
        "cross.kv": concatenate_rules(CROSS_ATTENTION + "k", CROSS_ATTENTION + "v"),
        "cross.out": CROSS_ATTENTION + "o",
        "ffn.up": read_with_fallback(
            DENSE + "wi", concatenate_rules(DENSE + "wi_0", DENSE + "wi_1")
        ),
        "ffn.down": DENSE + "wo",
        "final": "{stack}.final_layer_norm",
    },
    unused_pattern=r".*\.EncDecAttention\.relative_attention_bias\.weight",
)

LAYER = "{stack}.layers.{n}."
SELF_ATTENTION, CROSS_ATTENTION = LAYER + "self_attn.", LAYER + "encoder_attn."
BART = StateDictAdapter(
    preset="bart",
    defaults={"activation_function": "gelu", "decoder_start_token_id": 2},
    required_values={"scale_embedding": False},
    derived_values={
        "hidden_size": "d_model",
        "num_hidden_layers": "encoder_layers",
        "num_attention_heads": "encoder_attention_heads",
        "decoder_attention_heads": "encoder_attention_heads",
        "decoder_ffn_dim": "encoder_ffn_dim",
    },
    ffn=("activation_function", ACTIVATIONS),
    settings={
        "size.width": "d_model",
        "size.depth": lambda c: c["encoder_layers"] + c["decoder_layers"],
        "arch.encoder_depth": "encoder_layers",
        "size.heads": "encoder_attention_heads",
        "size.ffn": "encoder_ffn_dim",
        "position.max_length": "max_position_embeddings",
        "tokens.start": lambda c: [
            i for i in (c["decoder_start_token_id"], c.get("forced_bos_token_id")) if i is not None
        ],
    },
    prefix="model.",
    weights={
        "embedding": read_tied("shared", "encoder.embed_tokens", "decoder.embed_tokens"),
        "unembedding": "lm_head",
        "position": lambda read: read("{stack}.embed_positions")[2:],  # BART's offset is 2
        "initial": "{stack}.layernorm_embedding",
        "self.qkv": concatenate_rules(
            SELF_ATTENTION + "q_proj", SELF_ATTENTION + "k_proj", SELF_ATTENTION + "v_proj"
        ),
        "self.out": SELF_ATTENTION + "out_proj",
        "self.norm": LAYER + "self_attn_layer_norm",
        "cross.q": CROSS_ATTENTION + "q_proj",
        "cross.kv": concatenate_rules(CROSS_ATTENTION + "k_proj", CROSS_ATTENTION + "v_proj"),
        "cross.out": CROSS_ATTENTION + "out_proj",
        "cross.norm": LAYER + "encoder_attn_layer_norm",
        "ffn.up": LAYER + "fc1",
        "ffn.down": LAYER + "fc2",
        "ffn.norm": LAYER + "final_layer_norm",
    },
    zero_tensor="final_logits_bias",
)

LAYER = "encoder.layer.{n}."
SELF_ATTENTION = LAYER + "attention.self."
BERT = StateDictAdapter(
    preset="bert",
    defaults={"hidden_act": "gelu", "layer_norm_eps": 1e-12},
    required_values={"position_embedding_type": "absolute", "is_decoder": False},
    ffn=("hidden_act", {"gelu": "gelu"}),
    settings={
        "size.width": "hidden_size",
        "size.depth": "num_hidden_layers",
        "size.heads": "num_attention_heads",
        "size.ffn": "intermediate_size",
        "position.max_length": "max_position_embeddings",
        "model.norm_eps": "layer_norm_eps",
    },
    prefix="bert.",
    weights={
        "embedding": "embeddings.word_embeddings",
        "unembedding": "cls.predictions.decoder",
        "position": lambda read: (  # every token has token type 0
            read("embeddings.position_embeddings") + read("embeddings.token_type_embeddings")[0]
        ),
        "initial": "embeddings.LayerNorm",
        "self.qkv": concatenate_rules(
            SELF_ATTENTION + "query", SELF_ATTENTION + "key", SELF_ATTENTION + "value"
        ),
        "self.out": LAYER + "attention.output.dense",
        "self.norm": LAYER + "attention.output.LayerNorm",
        "ffn.up": LAYER + "intermediate.dense",
        "ffn.down": LAYER + "output.dense",
        "ffn.norm": LAYER + "output.LayerNorm",
        "head.dense": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head": read_with_fallback("cls.predictions.decoder", "cls.predictions"),
    },
    unused_pattern=r"pooler\..*|cls\.seq_relationship\..*|cls\.predictions\.bias|embeddings\.position_ids",
)

ADAPTERS = {family.preset: family for family in (GPT2, LLAMA, T5, BART, BERT)}
