# accelerate launch --config_file accelerate_config.yaml [--num_processes N] recipes/NAME.py
#
# MULTI_GPU selects torch's elastic agent, with or without a GPU. It starts N real ranks, and it leaves
# them 30 s to save after SIGTERM where the plain launcher leaves 5 s.
distributed_type: MULTI_GPU
num_processes: 1
main_process_port: 0
