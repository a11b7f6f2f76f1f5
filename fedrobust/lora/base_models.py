"""Recognise one base model under the different names that adapters' configs give it.

The same model may be named by its hub id, by a mirror's, by a quantised copy's, or by a local path.
``Qwen/Qwen2.5-7B``, ``unsloth/Qwen2.5-7B-bnb-4bit`` and ``/models/qwen2.5-7b/final`` all have one
``identity``. Only the names are read: no model is loaded or looked up.
"""

import re
from collections.abc import Collection, Sequence

_GENERIC_FOLDER = re.compile(
    r"final|best|last|latest|base|model|merged|output|hf|checkpoint-\d+|snapshots?|main|master"
    r"|[0-9a-f]{40}|weights"
)
"""Parts of a path that do not say which model it holds."""
_KAGGLE_PATH = re.compile(r"/([^/]+)/(?:transformers|pytorch|keras)/([^/]+)(?:/\d+)?/?$")
_QUANTISATION_SUFFIX = re.compile(
    r"([-_.](unsloth|bnb|awq|gptq|hqq|mlx|exl2|gguf|quantized|dynamic|hf|[48]-?bits?|int[48]"
    r"|(mx|nv)?fp(4|8|16|32)|bf16|nf4|w\d+a\d+|\d+g|g\d+|autoround))+$"
)
_HUB_ID = re.compile(r"(?!(models?|weights|checkpoints?|data)/)\w[\w.-]*/[\w.-]+")
"""``owner/model``, unless the first part looks like a local folder."""
_WORD_OR_NUMBER = re.compile(r"[^\W\d_]+|\d+")


def identity(name: str, others: Collection[str]) -> tuple[str, ...]:
    """Reduce a name to the words and numbers that say which model it is.

    The path, the publisher and any quantisation are dropped. ``others`` are the names that this one
    will be compared with. The hub ids among them show which words may be a publisher's name.
    """
    model = _QUANTISATION_SUFFIX.sub("", _model_part(name))
    model = model.rpartition("--")[2]  # the hub's cache names a folder models--owner--model
    owners = {other.partition("/")[0].lower() for other in others if _HUB_ID.fullmatch(other)}
    model = _without_owner(model, owners).removeprefix("meta-")
    return tuple(_WORD_OR_NUMBER.findall(model)) or (name,)


def best_name(names: Sequence[str]) -> str:
    """Choose, among one model's names, the name that other people are likeliest to be able to load.

    A hub id is best, then a name that is not quantised, then the commonest, then the shortest.
    """

    def preference(name: str) -> tuple[bool, bool, int, int]:
        is_hub_id = bool(_HUB_ID.fullmatch(name)) and "___" not in name
        is_quantised = bool(_QUANTISATION_SUFFIX.search(name.lower()))
        return is_hub_id, not is_quantised, names.count(name), -len(name)

    return max(sorted(names), key=preference)


def _model_part(name: str) -> str:
    """The part of a path or a hub id that names the model, in lower case."""
    path = name[-400:].replace("\\", "/").lower()
    kaggle_match = _KAGGLE_PATH.search(path) if "kaggle" in path else None
    if kaggle_match:
        family, variant = kaggle_match.groups()  # such as qwen2.5 and 0.5b-instruct
        return variant if variant.startswith(family[:4]) else f"{family}-{variant}"

    parts = [part for part in path.split("/") if part]
    cache_folders = [part for part in parts if part.startswith("models--")]
    if cache_folders:
        return cache_folders[-1]
    specific_parts = [part for part in parts if not _GENERIC_FOLDER.fullmatch(part)]
    if specific_parts:
        return specific_parts[-1]
    return parts[-1] if parts else path


def _without_owner(folder: str, owners: set[str]) -> str:
    """Drop the owner from a folder that is named ``owner/model`` with the slash replaced."""
    for separator in re.finditer("[-_]+", folder):
        prefix, rest = folder[: separator.start()], folder[separator.end() :]
        is_known_owner = "_" in separator[0] and prefix in owners
        is_repeated = rest.startswith(prefix.removeprefix("meta-"))  # as in qwen-qwen2.5
        if is_known_owner or is_repeated:
            return rest
    return folder
