# A tokenizer.json, a directory that holds one, or a model's name on the Hugging Face Hub.
_target_: archlab.data.pretrained.Pretrained
name: ???
revision: null
