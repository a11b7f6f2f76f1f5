"""Render a sample with a model's own chat template, and find which parts of the text are answers.

A chat template is a Jinja program that comes with a tokenizer. It does not say what input it
accepts, or where an answer begins and ends in its output. So this package finds out by rendering
short trial conversations. Start at ``masking.py``, which uses the rest:

- ``template.py`` runs a template.
- ``dialect.py`` rewrites a conversation into the form that one template accepts.
- ``trials.py`` has the trial conversation, and detects that form with it.
- ``framing.py`` finds the text that a template writes before and after an answer.
- ``markers.py`` tracks where each turn ends up in a template's output.
"""
