# DDP on two machines with 8 GPUs each and a shared output folder. Run this on each, with its own rank:
#   accelerate launch --config_file FOLDER/multi_node.yaml --machine_rank 0 --main_process_ip HOST -m hf_emonavi lora --config RECIPE.yaml
# HOST is the address of machine 0, and num_processes counts the GPUs of all machines.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
