"""Compare image models loaded by init=hf:NAME with `transformers`."""

import json

import numpy as np
import pytest
import small
import torch
from hub import transformers
from PIL import Image

import archlab
from archlab import build
from archlab.batch import Batch, ImageTokens
from archlab.config.composition import compose
from archlab.data.pixels import load_image, resize_image
from archlab.errors import InvalidInputError
from archlab.pretrained import open_weight_source
from archlab.training.job import Job
from archlab.training.run import run_job

VIT = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
VIT |= {"intermediate_size": 40, "image_size": [24, 16], "patch_size": 8, "layer_norm_eps": 0.01}
# Grids of 12, 6 and 3 tokens a side: two merges, two stages that shift, and one that does not
SWIN = {"embed_dim": 8, "depths": [2, 3, 2], "num_heads": [2, 1, 4], "window_size": 3}
SWIN |= {"image_size": 24, "patch_size": 2, "mlp_ratio": 1.5, "layer_norm_eps": 0.01}
PREPROCESSOR_SETTINGS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.1], "resample": 3}
MODEL_SPECS = {
    "vit": ("ViTForImageClassification", VIT, {"size": {"height": 24, "width": 16}}),
    "swin": ("SwinForImageClassification", SWIN, {"size": 24} | PREPROCESSOR_SETTINGS),
    "even swin": (
        "SwinModel",
        SWIN | {"image_size": [16, 32], "window_size": 2, "depths": [2, 2], "num_heads": [2, 2]},
        {"size": {"height": 16, "width": 32}, "do_normalize": False},
    ),
}
TASK_OVERRIDES = (
    "data=digit-strips",
    "data.train_examples=20",
    "data.test_examples=4",
    "batch.examples=4",
)


def save_model(kind, directory, **changes):
    class_name, settings, processor_settings = MODEL_SPECS[kind]
    cls = getattr(transformers, class_name)
    model = cls(cls.config_class(**settings | changes)).eval()
    torch.manual_seed(0)
    for key, p in model.named_parameters():
        noise = torch.randn_like(p)
        p.data = noise / 4 if p.ndim > 1 else noise / 4 + key.endswith("weight")
    model.save_pretrained(directory)
    processor = transformers.ViTImageProcessorPil(**processor_settings)
    processor.save_pretrained(directory)
    return model, processor


def build_initial_model(name):
    config = compose([f"init=hf:{name}", *small.SIZE])
    design = build.select_training_kernel(build.design(config, 5, 0), "cpu", half=False)
    return open_weight_source(config["init"]).build_initial_model(config, design)


@torch.no_grad()
def compute_hidden_state_error(model, reference, processor):
    """Return the relative error of the last hidden states, for images that need resizing."""
    noise = np.random.default_rng(0).integers(256, size=(2, 9, 7, 3), dtype=np.uint8)
    sizes = (301, 187), (50, 333)
    images = [Image.fromarray(x).resize(size) for x, size in zip(noise, sizes, strict=True)]
    expected = reference.base_model(**processor(images, return_tensors="pt")).last_hidden_state
    image_spec = model.design.vision.image_spec
    pictures = [
        ImageTokens(resize_image(load_image(image, ""), image_spec), image_spec.token_count)
        for image in images
    ]
    stack_inputs = model.eval().plan_teacher_forcing(
        Batch.from_examples([(picture, [1]) for picture in pictures])
    )
    return small.compute_relative_error(
        model.vision.compute_features(*stack_inputs[0].images), expected.flatten(0, 1)
    )


@pytest.mark.parametrize("kind", MODEL_SPECS)
def test_random_weights_match_transformers(kind, tmp_path):
    reference = save_model(kind, tmp_path)
    error = compute_hidden_state_error(build_initial_model(tmp_path), *reference)
    print(f"{kind}: relative error of hidden states {error:.1e}")
    assert error < 1e-5


@pytest.mark.slow
def test_pretrained_vit_matches_transformers():
    name = "google/vit-base-patch16-224"
    try:
        reference = transformers.ViTForImageClassification.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"Cannot download {name}: {error}")
    relative_error = compute_hidden_state_error(
        build_initial_model(name),
        reference,
        transformers.ViTImageProcessorPil.from_pretrained(name),
    )
    print(f"{name}: relative error of hidden states {relative_error:.1e}")
    assert relative_error < 1e-4


def test_vision_encoder_fine_tunes_with_text_preset_and_serves_as_init(tmp_path):
    reference, _ = save_model("vit", tmp_path / "vit")
    overrides = (
        *TASK_OVERRIDES,
        *small.SIZE,
        "preset=llama",
        "trainer.max_steps=2",
        "trainer.accelerator=cpu",
    )
    config = compose([*overrides, f"init=hf:{tmp_path / 'vit'}"])
    assert (config["optim"]["lr"], config["choices"]["tokenizer"]) == (1e-4, "char")
    result = run_job(Job(config, tmp_path / "run", "test"))
    position_embeddings = archlab.load(tmp_path / "run", device="cpu").model.vision.places.weight
    assert (
        0
        < small.compute_relative_error(
            position_embeddings, reference.vit.embeddings.position_embeddings[0]
        )
        < 0.01
    )
    second_config = compose(
        [*TASK_OVERRIDES, f"init={tmp_path / 'run'}", "trainer.max_steps=0", overrides[-1]]
    )
    assert run_job(Job(second_config, tmp_path / "again", "test"))["test"] == result["test"]
    for override, message in {
        "vision.size=32": "vision.size=",
        "vision=swin": "vision=vit",
    }.items():
        with pytest.raises(InvalidInputError, match=f"has {message}"):
            run_job(
                Job(
                    compose([*overrides, f"init=hf:{tmp_path / 'vit'}", override]),
                    tmp_path / "no",
                    "",
                )
            )
    with pytest.raises(InvalidInputError, match="writes no text"):
        archlab.load(f"hf:{tmp_path / 'vit'}")


@pytest.mark.parametrize(
    ("changes", "steps", "message"),
    [
        ({"use_absolute_embeddings": True}, {}, "use_absolute_embeddings=True"),
        ({"hidden_act": "relu"}, {}, "hidden_act=relu"),
        ({"window_size": 2}, {}, "3 by 3 tokens and window_size=2"),
        ({}, {"do_center_crop": True}, "do_center_crop=True"),
        ({}, {"size": 32}, "size=32"),
        ({}, {"resample": 0}, "resample=0"),
    ],
)
def test_unsupported_setting_raises_input_error(changes, steps, message, tmp_path):
    save_model("swin", tmp_path, **changes)
    path = tmp_path / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | steps))
    with pytest.raises(InvalidInputError, match=message):
        open_weight_source(f"hf:{tmp_path}")
