# One GPU if there is one, and else the CPU.
accelerator: auto
devices: 1  # on each node; auto: every GPU, or two processes on a CPU
num_nodes: 1
strategy: auto
precision: auto  # bf16-mixed where the hardware has it, and else 32-true
max_steps: 1000
enable_progress_bar: true
