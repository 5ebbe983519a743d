# Predict every token of a window of running text, with no source.
_target_: archlab.data.objectives.language_model.CausalLM
