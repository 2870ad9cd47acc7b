# Several GPUs in one machine, each with the whole model. The fastest layout, if the model fits.
#   accelerate launch --config_file recipes/accelerate/ddp.yaml --num_processes 8 recipes/lora.py --config recipes/lora.yaml
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
