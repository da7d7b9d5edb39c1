"""A function that cannot be served names what it did, and where."""

import pytest
import torch

import headway
from tests.dense.harness import draw
from tests.paged import harness as paged
from tests.paged.harness import normal

TABLE = normal(4, 4)
PADDED, BY_FREQUENCY = torch.nn.Embedding(4, 2, padding_idx=0), torch.nn.Embedding(4, 2, scale_grad_by_freq=True)


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (lambda s, b, h, i, j: s.exp().lgamma().sin(), NotImplementedError, "uses torch.Tensor.lgamma"),
        (lambda s, b, h, i, j: s + torch.rand_like(s), NotImplementedError, "uses torch.rand_like"),
        (lambda s, b, h, i, j: s if i > j else -s, TypeError, "branches on a value.*__bool__"),
        (lambda s, b, h, i, j: s + [1, 2][h], TypeError, "branches on a value.*__index__"),
        (lambda s, b, h, i, j: s * s.item(), TypeError, "reads it.*item"),
        (lambda s, b, h, i, j: s + TABLE, ValueError, r"a tensor of shape \(4, 4\)"),
        (lambda s, b, h, i, j: s + TABLE[h].exp(), ValueError, r"a slice of shape \(4,\)"),
        (lambda s, b, h, i, j: s + torch.dot(TABLE[h], s), ValueError, r"a slice of shape \(4,\)"),
        (lambda s, b, h, i, j: s + TABLE[h].dot(s.unsqueeze(0)), ValueError, r"a slice of shape \(4,\)"),
        (lambda s, b, h, i, j: s + TABLE[:, h], TypeError, "indexes a tensor by slice"),
        (lambda s, b, h, i, j: s + TABLE[h, s], TypeError, "indexes a tensor by torch.float32"),
        (lambda s, b, h, i, j: s + TABLE[h, i, j], IndexError, "3 indices"),
        (lambda s, b, h, i, j: TABLE[0, 0].add_(s), ValueError, "writes to a tensor"),
        (lambda s, b, h, i, j: s.float().mul_(2) + s, ValueError, "changed in place through another"),
        (lambda s, b, h, i, j: s.detach() + s.mul_(2), ValueError, "changed in place through another"),
        (lambda s, b, h, i, j: s + PADDED(j)[h], NotImplementedError, "an Embedding with padding_idx"),
        (lambda s, b, h, i, j: s + BY_FREQUENCY(j)[h], NotImplementedError, "an Embedding with.*scale_grad_by_freq"),
        (lambda s, b, h, i, j: torch.stack([s, s]), ValueError, "more than one value from torch.stack"),
        (lambda s, b, h, i, j: TABLE[h], ValueError, r"must return one score.*got shape \(4,\)"),
        (lambda s, b, h, i, j: s + TABLE[h], ValueError, r"must return one score.*got shape \(4,\)"),
        (lambda s, b, h, i, j: TABLE, ValueError, r"must return one score.*got shape \(4, 4\)"),
        (lambda s, b, h, i, j: None, ValueError, "must return one score.*got NoneType"),
    ],
)
def test_the_error_names_the_step_and_the_line(score_mod, error, message):
    with pytest.raises(
        error, match=f"^score_mod .*{message}.*test_errors.py, line {score_mod.__code__.co_firstlineno}$"
    ):
        headway.attention(*draw(1, 4)[:3], score_mod=score_mod)


def test_a_derivative_of_the_users_own_is_not_dropped():
    with pytest.raises(NotImplementedError, match=r"round.*in an autograd\.Function"):
        headway.attention(*draw(1, 4)[:3], score_mod=lambda s, *_: Straight.apply(s))


def test_a_read_under_no_grad_is_given_no_gradient():
    def attend(table):
        return headway.attention(*draw(1, 4)[:3], score_mod=lambda s, b, h, i, j: s + read(table, i, j))

    read = torch.no_grad()(lambda table, *indices: table[indices])
    attend(TABLE)
    with pytest.raises(NotImplementedError, match="reads a tensor under no_grad"):
        attend(TABLE.clone().requires_grad_())


def test_a_result_that_was_changed_through_another_tensor():
    with pytest.raises(ValueError, match=r"changed in place through another.*test_errors\.py"):
        headway.attention(*draw(1, 4)[:3], score_mod=lambda s, *_: (s, s.float().mul_(2))[0])


@torch.library.custom_op("headway_tests::exp", mutates_args=())
def not_the_exponential(x: torch.Tensor) -> torch.Tensor:
    return x + 1


not_the_exponential.register_fake(torch.empty_like)
not_the_exponential.register_autograd(lambda ctx, gradient: gradient)


def test_a_users_operator_is_not_taken_for_its_namesake():
    with pytest.raises(NotImplementedError, match=r"headway_tests\.exp"):
        headway.attention(*draw(1, 4)[:3], score_mod=lambda s, *_: not_the_exponential(s))


def test_what_is_no_function_or_reads_another_device():
    q, k, v, _ = draw(1, 4)
    with pytest.raises(TypeError, match="score_mod must be a function"):
        headway.attention(q, k, v, score_mod=TABLE)
    with pytest.raises(ValueError, match="score_mod reads a tensor on device meta"):
        headway.attention(q, k, v, score_mod=lambda s, b, h, i, j: TABLE.to("meta")[i, j])
    with pytest.raises(TypeError, match="'score_mod'"):
        headway.functional.forward(q, k, v, score_mod=lambda s, *_: s)


def test_no_derivative_that_is_not_served_comes_out_as_zero():
    (q, k, v, _), weight = draw(1, 4, dtype=torch.float32), normal().requires_grad_()

    def attend(w):
        return headway.attention(q, k, v, score_mod=lambda s, *_: s * w)

    with pytest.raises(NotImplementedError, match="no second derivative"):
        (first,) = torch.autograd.grad(attend(weight).sum(), weight, create_graph=True)
        (first * weight).backward()
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(attend, (weight,), (weight,))
    with pytest.raises(ValueError, match="a tensor that score_mod reads requires a gradient"):
        paged.draw([9]).attend(None, score_mod=lambda s, *_: s * weight)
