# Several GPUs in one machine, with gradients and optimizer state sharded by DeepSpeed.
#   accelerate launch --config_file FOLDER/zero2.yaml --num_processes 8 -m hf_emonavi lora --config RECIPE.yaml
# Needs the deepspeed extra. For stage 1, add --zero_stage 1.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: auto
  offload_optimizer_device: none
  zero3_init_flag: false
