"""ELP, ELP-plus and ELP-PPO: distillation of a privileged teacher."""
