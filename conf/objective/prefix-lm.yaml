# Predict the rest of a window of running text from its start.
_target_: archlab.data.objectives.language_model.PrefixLM
prefix: 0.5  # the source's fraction of the window
