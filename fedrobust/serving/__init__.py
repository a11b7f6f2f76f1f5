"""Write a tuned model for programs that know nothing of fedrobust, one layer at a time.

Start at ``merged.py``, which adds an adapter to the layers that ``checkpoint.py`` reads. Then, by
format:

- ``transformers_folder.py`` writes safetensors, for transformers and vLLM.
- ``gguf_file.py`` writes a file for llama.cpp, and ``gguf_vocabulary.py`` puts the tokenizer in it.
  ``modelfile.py`` describes that file to Ollama.
"""
