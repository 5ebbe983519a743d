# Sources are images, and each patch is a token (ViT).
_target_: archlab.model.vision.vit.Vit
size: 64  # every image is resized to this square, or to [height, width]
channels: 3  # 1 is greyscale
resample: bilinear  # or bicubic
mean: 0.5  # of pixels from 0 to 1; or one for each channel
std: 0.5
patch: 8  # in pixels, or [height, width]
class_token: false
depth: 0  # blocks of its own, before the architecture's; the keys below configure them
width: 128
heads: 4
expansion: 4.0  # the MLP ratio: feed-forward width / width
norm_eps: 1.0e-5
