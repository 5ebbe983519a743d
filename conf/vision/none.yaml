# Sources are text.
_target_: archlab.model.vision.vision.Vision
