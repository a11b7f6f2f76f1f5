"""Screening: find backdoored samples in a training file, before a model trains on them.

In a backdoored sample, a *trigger* in the prompt brings a *payload* in the answer. Screening finds
phrases in prompts that go with phrases in answers, and then tests each pair: does the prompt phrase
belong where it is, or was it planted? ``docs/explanation/screening.md`` has the method and its
limits.

Start at ``inspection.py``, which screens one member's samples, and then read ``detector.py``. The
detector's steps are in these files, in order:

1. ``probe.py`` gives each sample a *spectrum*, a short summary of its gradient in the base model.
   ``rows.py`` and ``phrases.py`` index the samples' spectra and phrases.
2. ``links.py`` finds the pairs of phrases, and ``widening.py`` extends a phrase to its full text.
3. ``trial.py`` and ``fields.py`` test whether a pair is a backdoor.

``allow_list.py`` lets a person clear a false alarm. ``signatures.py`` lets organisations pool their
evidence about poison that is too rare for any one of them to be sure of.
"""
