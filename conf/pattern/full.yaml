# Full attention, under the architecture's attention mask.
_target_: archlab.model.patterns.pattern.Pattern
