"""Admission: the one place where members' tensors are checked. Nothing after it checks again.

A ``Layout`` describes the updates that a round expects. ``Layout.admit`` compares one member's
tensors with it, and either returns them as a ``Vector`` or raises ``RefusedError`` with the reason.
``Layout.export`` goes the other way, from a merged ``Vector`` back to a state dict.

An admitted update has the right keys, shapes and dtypes, holds no NaN or infinity, has a bounded
norm, and has LoRA factors that are safe for float32 arithmetic.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from fedrobust.errors import InputError, RefusedError, quote
from fedrobust.lora.experts import stacked_pairs
from fedrobust.lora.state_dicts import Tensors, factor_pairs, require_plain_products
from fedrobust.lora.vector import Product, Vector, at_least_float32

MAX_NORM = 1e15
"""The largest norm of a tensor or a LoRA product. Its square still fits in float32."""

MAX_RANK = 1024

Scale = float | Mapping[str, float]
"""LoRA's scale: one number for all modules, or one for each ``A`` key."""

COUNTER_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_MAX_CANCELLATION = 16
"""The squared norms of a product's rank-one terms may sum to this many times its squared norm."""
_MAX_FACTOR_NORM = 1e6

_ANY_RANK = -1
"""Stands for the rank when shapes are compared, since members may use different ranks."""

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Admitted:
    """An update that has passed admission."""

    vector: Vector
    """The floating-point tensors, which the rule judges and merges."""
    counters: Tensors
    """The integer tensors, such as batch counts. They take no part in distances or angles."""


@dataclass(frozen=True, eq=False)
class Layout:
    """The keys, shapes and dtypes that an update must have.

    With ``flat=True``, the constructors treat LoRA factors like any other tensor. Otherwise each
    pair of factors is judged as the product ``B·A``, and may have any rank up to ``max_rank``.
    """

    template: Tensors
    """An example of a valid update. Its values are not used."""
    pairs: Mapping[str, str]
    """``A`` key to ``B`` key for each module that is judged as a product."""
    max_rank: int = MAX_RANK

    @staticmethod
    def of(template: Tensors, *, flat: bool, max_rank: int = MAX_RANK) -> Layout:
        """The layout of updates that look like ``template``."""
        ordered = {key: template[key] for key in sorted(template)}
        pairs = {} if flat else _product_pairs(template)
        return Layout(ordered, pairs, max_rank)

    @staticmethod
    def for_updates_to(model: Tensors, *, flat: bool) -> Layout:
        """The layout of updates to ``model``, which may not exceed the model's rank."""
        rank = max((len(model[a_key]) for a_key in _product_pairs(model)), default=MAX_RANK)
        return Layout.of(model, flat=flat, max_rank=rank)

    @staticmethod
    def of_majority(updates: Sequence[Tensors], *, flat: bool) -> Layout:
        """The commonest layout among ``updates``: first by keys and shapes, then by dtypes."""
        all_shapes = [_comparable_shapes(update, flat) for update in updates]
        common_shapes = majority(all_shapes, "keys and shapes")
        candidates = [
            update
            for update, shapes in zip(updates, all_shapes, strict=True)
            if shapes == common_shapes
        ]
        keys = [key for key, _ in common_shapes]
        all_dtypes = [tuple(update[key].dtype for key in keys) for update in candidates]
        common_dtypes = majority(all_dtypes, "dtypes")
        return Layout.of(candidates[all_dtypes.index(common_dtypes)], flat=flat)

    @staticmethod
    def expected(updates: Sequence[Tensors], base: Tensors | None, *, flat: bool) -> Layout:
        """The layout of ``base``, or the commonest layout among ``updates`` if there is no base.

        Where over half of the updates send a tensor in one float dtype, that dtype replaces the
        base's.
        """
        if base is None:
            return Layout.of_majority(updates, flat=flat)
        template = dict(base)
        for key, tensor in base.items():
            dtypes = [update[key].dtype for update in updates if key in update]
            commonest = max(set(dtypes), key=dtypes.count, default=tensor.dtype)
            if commonest in _FLOAT_DTYPES and 2 * dtypes.count(commonest) > len(updates):
                template[key] = tensor.to(commonest)
        return Layout.of(template, flat=flat)

    def admit(self, tensors: Tensors, scale: Scale = 1.0) -> Admitted:
        """Check one update. Raises :class:`RefusedError` with the reason if it is malformed."""
        self._check_keys(tensors)
        if self.pairs:
            require_plain_products(tensors)
        remaining = {key: self._checked_tensor(key, tensors[key]) for key in self.template}

        products = {}
        for a_key, b_key in self.pairs.items():
            module_scale = scale[a_key] if isinstance(scale, Mapping) else scale
            b, a = remaining.pop(b_key), remaining.pop(a_key)
            products[a_key] = self._checked_product(a_key, b, a, module_scale)

        dense, counters = {}, {}
        for key, tensor in remaining.items():
            if tensor.shape != self.template[key].shape:
                raise _wrong_shape(key, tensor, self.template[key].shape)
            if tensor.is_floating_point():
                dense[key] = tensor
            else:
                counters[key] = tensor

        _check_norms(dense)
        return Admitted(Vector(dense, _well_conditioned(products)), counters)

    def export(self, vector: Vector, scale: float = 1.0) -> dict[str, Tensor]:
        """Turn ``vector`` into the float tensors of a state dict, for use at LoRA ``scale``."""
        tensors = dict(vector.dense)
        for a_key, product in vector.products.items():
            b_key = self.pairs[a_key]
            b = product.b * (product.scale / scale)
            tensors[a_key] = product.a.reshape(product.rank, *self.template[a_key].shape[1:])
            tensors[b_key] = b.reshape(*b.shape, *self.template[b_key].shape[2:])
        return {key: _cast(tensor, self.template[key].dtype) for key, tensor in tensors.items()}

    def _check_keys(self, tensors: Tensors) -> None:
        if tensors.keys() == self.template.keys():
            return
        missing = self.template.keys() - tensors.keys()
        if missing:
            raise RefusedError(f"missing keys: {_summarise_keys(missing)}")
        unexpected = tensors.keys() - self.template.keys()
        raise RefusedError(f"unexpected keys: {_summarise_keys(unexpected)}")

    def _checked_tensor(self, key: str, tensor: Tensor) -> Tensor:
        """Check the tensor's dtype, and return it on the template's device."""
        expected = self.template[key]
        if tensor.dtype != expected.dtype:
            raise RefusedError(
                f"wrong dtype for {quote(key)}: {tensor.dtype}, not {expected.dtype}"
            )
        if tensor.dtype not in _FLOAT_DTYPES and tensor.dtype not in COUNTER_DTYPES:
            raise RefusedError(f"the dtype of {quote(key)}, {tensor.dtype}, cannot be merged")
        return tensor if tensor.device == expected.device else tensor.to(expected.device)

    def _checked_product(self, a_key: str, b: Tensor, a: Tensor, scale: float) -> Product:
        """Check the shapes and the rank of one module's factors, and return them as matrices."""
        b_key = self.pairs[a_key]
        template_a, template_b = self.template[a_key].shape, self.template[b_key].shape
        if a.shape[1:] != template_a[1:] or not len(a):
            raise _wrong_shape(a_key, a, template_a)
        rank = len(a)
        expected_b = (template_b[0], rank, *template_b[2:])
        if b.shape != expected_b:
            raise _wrong_shape(b_key, b, expected_b)
        if rank > self.max_rank:
            raise RefusedError(f"oversize: {quote(a_key)} has rank {rank}, over {self.max_rank}")
        return Product(b.flatten(1), a.flatten(1), scale)


def majority(votes: Iterable[T], subject: str) -> T:
    """The commonest vote. A tie is an error, since breaking it would depend on the order.

    ``subject`` says in that error what was voted on.
    """
    ranking = Counter(votes).most_common(2)
    winner, winning_count = ranking[0]
    if len(ranking) == 2 and ranking[1][1] == winning_count:
        raise InputError(
            f"The updates disagree on their {subject}, and no majority settles it. "
            "Leave out those that do not belong, or give the base that they started from."
        )
    return winner


def _check_norms(tensors: Tensors) -> None:
    """Refuse NaN, infinity, and norms over ``MAX_NORM``."""
    if not tensors:
        return
    norms = torch._foreach_norm(list(tensors.values()))
    if all(norm.item() <= MAX_NORM for norm in norms):
        return
    # The slower check names the tensor at fault. It finds none if a float16 norm only overflowed.
    for key, tensor in tensors.items():
        _check_norm(key, tensor)


def _check_norm(key: str, tensor: Tensor) -> None:
    values = tensor.reshape(-1)
    if values.element_size() < 4:
        values = values.float()
    if torch.dot(values, values).item() <= MAX_NORM**2:
        return
    if not values.isfinite().all():
        raise RefusedError(f"NaN or infinity in {quote(key)}")
    raise RefusedError(f"oversize values: the norm of {quote(key)} is over {MAX_NORM:g}")


def _well_conditioned(products: Mapping[str, Product]) -> dict[str, Product]:
    """The same products, with factors that float32 arithmetic can be trusted with.

    ``(BR, R⁻¹A)`` is the same product for any invertible ``R``. But with an ill-conditioned ``R``
    the rank-one terms are huge and cancel each other, and round-off then hides the true norm. Such
    factors are replaced through a float64 QR. Sound factors are kept, which copies nothing.
    """
    keys_by_kind = defaultdict[Hashable, list[str]](list)
    for key, product in products.items():
        kind = product.b.shape, product.a.shape, product.a.dtype, product.a.device
        keys_by_kind[kind].append(key)

    is_sound: dict[str, bool] = {}
    for keys in keys_by_kind.values():
        verdicts = _are_sound([products[key] for key in keys])
        is_sound.update(zip(keys, verdicts, strict=True))

    return {
        key: product if is_sound[key] else _refactor(key, product)
        for key, product in products.items()
    }


def _are_sound(products: Sequence[Product]) -> list[bool]:
    """Whether each product can keep its factors. One that holds NaN or infinity cannot.

    The products must have one shape. They are checked together, so that a GPU gets a few large
    calls and is waited for only once.
    """
    dtype = at_least_float32(products[0].a.dtype)
    gram_b = _stacked_grams([product.b.T for product in products], dtype)
    gram_a = _stacked_grams([product.a for product in products], dtype)
    gram_b, gram_a = torch.stack([gram_b, gram_a]).cpu().double()

    # The squared norms of each column of B, each row of A, each whole B·A, and its rank-one terms.
    column_squares, row_squares = gram_b.diagonal(0, 1, 2), gram_a.diagonal(0, 1, 2)
    product_squares = (gram_b * gram_a).sum((1, 2))
    term_squares = (column_squares * row_squares).sum(1)

    scales = product_squares.new_tensor([abs(product.scale) for product in products])
    norms = scales * product_squares.clamp_min(0).sqrt()
    small_factors = torch.maximum(column_squares.sum(1), row_squares.sum(1)) < _MAX_FACTOR_NORM**2
    little_cancellation = term_squares <= _MAX_CANCELLATION * product_squares
    return (small_factors & little_cancellation & (norms <= MAX_NORM)).tolist()


def _stacked_grams(matrices: list[Tensor], dtype: torch.dtype) -> Tensor:
    """``M @ M.T`` for each matrix ``M``, computed in ``dtype``."""
    if matrices[0].is_cpu:  # copying them into one tensor first would double the time
        converted = (matrix.to(dtype) for matrix in matrices)
        return torch.stack([matrix @ matrix.T for matrix in converted])
    stack = torch.stack(matrices).to(dtype)
    return stack @ stack.mT


def _refactor(key: str, product: Product) -> Product:
    """Factor the same matrix anew, with orthonormal rows in ``A``. Refuses an unbounded matrix."""
    dtype = at_least_float32(product.a.dtype)
    b, a = product.b.to(dtype), product.a.to(dtype)
    if not (b.isfinite().all() and a.isfinite().all()):
        raise RefusedError(f"NaN or infinity in the factors of {quote(key)}")
    basis, triangle = torch.linalg.qr(a.double().T)
    b = product.scale * (b.double() @ triangle.T)
    _check_norm(key, b)  # A is orthonormal, so this is the norm of the whole product

    # QR returns fewer columns than the rank if the rank exceeds the module's input width.
    padding = (0, product.rank - basis.shape[1])
    b = torch.nn.functional.pad(b, padding)
    basis = torch.nn.functional.pad(basis, padding)
    return Product(b.to(dtype), basis.T.to(dtype))


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to ``dtype``, clamping values that would overflow to infinity."""
    if tensor.dtype != dtype:
        tensor = tensor.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    return tensor.contiguous()


def _product_pairs(tensors: Tensors) -> dict[str, str]:
    """``A`` key to ``B`` key for each pair of factors that can be multiplied.

    A mixture-of-experts layer's stacked factors are left out, since their product means nothing.
    """

    def is_float_matrix(key: str) -> bool:
        return tensors[key].ndim >= 2 and tensors[key].is_floating_point()

    stacked = stacked_pairs(tensors)
    return {
        a_key: b_key
        for a_key, b_key in factor_pairs(tensors).items()
        if a_key not in stacked and is_float_matrix(a_key) and is_float_matrix(b_key)
    }


def _comparable_shapes(tensors: Tensors, flat: bool) -> Shapes:
    """The keys and shapes in sorted order. Unless ``flat``, LoRA ranks are masked."""
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    if not flat:
        for a_key, b_key in _product_pairs(tensors).items():
            shapes[a_key] = (_ANY_RANK, *shapes[a_key][1:])
            shapes[b_key] = (shapes[b_key][0], _ANY_RANK, *shapes[b_key][2:])
    return tuple(sorted(shapes.items()))


def _wrong_shape(key: str, tensor: Tensor, expected: Sequence[int]) -> RefusedError:
    return RefusedError(
        f"wrong shape for {quote(key)}: {quote(tuple(tensor.shape))}, not {tuple(expected)}"
    )


def _summarise_keys(keys: set[str]) -> str:
    first = quote(min(keys))
    return first if len(keys) == 1 else f"{first} and {len(keys) - 1} more"
