# Arguments of Lightning's Trainer. Add any other with a plus: +trainer.accumulate_grad_batches=4.
max_epochs: null   # null: 3 for fine-tuning and 10 frozen (more for few rows), 40 for features
accelerator: auto  # CUDA if there is a GPU, else the CPU
devices: 1
num_nodes: 1
strategy: auto
precision: auto    # mixed on a GPU, else 32-true
