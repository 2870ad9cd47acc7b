# Several GPUs in one machine, with weights, gradients and optimizer state sharded by DeepSpeed.
#   accelerate launch --config_file FOLDER/zero3.yaml --num_processes 8 -m hf_emonavi lora --config RECIPE.yaml
# Needs the deepspeed extra.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 3
  gradient_accumulation_steps: auto
  offload_optimizer_device: none
  offload_param_device: none
  zero3_init_flag: true
  zero3_save_16bit_model: true  # without it, Trainer saves no model that loads by itself
