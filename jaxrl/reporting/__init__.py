"""Reports on a run: the console, log files, TensorBoard, Weights & Biases and the HTML report."""
