"""The data and rules that the command, the planner and the gate share. Each is declared here and nowhere else."""
