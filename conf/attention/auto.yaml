# The fastest kernel that suits the run and the device.
_target_: archlab.model.kernels.auto.Auto
