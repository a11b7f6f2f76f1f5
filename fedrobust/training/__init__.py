"""Load a base model, train its LoRA adapter, score it, and generate with it.

Start at ``learner.py``, which holds the model and has the training loop. Then, by job:

- Training: ``local.py`` is one member's turn. ``objectives/`` has the losses, ``gradients.py``
  backpropagates them, and ``privacy/`` is DP-SGD. ``planning.py`` chooses default settings.
- Scoring: ``scoring.py`` batches rows and chunks logits for everything that reads a model.
  ``evaluation.py``, ``margins.py`` and ``metrics.py`` make figures of that.
- Generating: ``generation.py``. ``decoding.py`` has its loops, and ``streams.py`` their caches.
- Memory: ``budget.py`` sizes every pass, and backs off when memory runs out.
- Loading: ``loading.py``, ``lora.py`` and ``tokenizers.py``. ``placement.py`` chooses devices.
- Speed: ``forward.py`` is one pass, and lists its savings. ``stacked.py`` trains many adapters on
  one GPU, and ``replicas.py`` one adapter on many.
"""

import os

# The hub's client reads this once, as it is imported. A value that the user set stands.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
