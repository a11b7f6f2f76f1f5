"""LoRA adapters as data: their algebra, their bytes and their folders. No model is loaded here.

Start at ``vector.py``, which has the algebra, and then read ``folder.py``.
"""
