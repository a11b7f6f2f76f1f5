"""Send a run's figures to TensorBoard, MLflow, Weights & Biases or Prometheus.

Start at ``tracker.py``, which a simulation, a coordinator, a member and a peer all use.
``figures.py`` says which figures there are, and ``clients.py`` talks to each library.
"""
