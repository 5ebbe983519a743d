# A penalty on attention logits, linear in distance.
_target_: archlab.model.position.Alibi
