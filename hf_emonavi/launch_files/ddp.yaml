# Several GPUs in one machine, each with the whole model. The fastest layout, if the model fits.
#   accelerate launch --config_file FOLDER/ddp.yaml --num_processes 8 -m hf_emonavi lora --config RECIPE.yaml
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
