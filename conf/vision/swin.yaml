# Sources are images, read in shifted windows and merged into fewer tokens (Swin).
_target_: archlab.model.vision.swin.Swin
size: 64  # every image is resized to this square, or to [height, width]
channels: 3  # 1 is greyscale
resample: bilinear  # or bicubic
mean: 0.5  # of pixels from 0 to 1; or one for each channel
std: 0.5
patch: 4  # in pixels, or [height, width]
window: 4  # tokens along a side
width: 32  # of the first stage; each merge doubles it, and leaves a quarter of the tokens
depths: [2, 2]  # blocks in each stage
heads: [2, 4]
expansion: 4.0  # the MLP ratio: feed-forward width / width
norm_eps: 1.0e-5
