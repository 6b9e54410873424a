"""Training on any number of processes: `fit`, the Trainers, and the step, back ends and checkpoints that they use."""
