# Predict the target, then the end token, from the source.
_target_: archlab.data.objectives.seq2seq.Seq2Seq
